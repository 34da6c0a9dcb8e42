"""The convention that `X.scale` multiplies the quantized tensor `X.weight`."""

from collections.abc import Iterable

from jaxggml._gguf.layout import TensorInfo
from jaxggml._qtype import FLOAT_DTYPES


def scale_name(weight_name: str) -> str | None:
    stem, dot, suffix = weight_name.rpartition(".")
    return f"{stem}.scale" if dot and suffix == "weight" else None


def find_scales(infos: Iterable[TensorInfo]) -> dict[TensorInfo, TensorInfo]:
    """Maps each quantized weight that has a scale beside it to that scale."""
    by_name: dict[str | None, TensorInfo] = {info.name: info for info in infos}
    return {
        info: by_name[scale_name(info.name)]
        for info in by_name.values()
        if info.qtype is not None and scale_name(info.name) in by_name
    }


def scale_problem(weight: TensorInfo, scale: TensorInfo) -> str | None:
    """Why the weight cannot carry this scale, if it cannot."""
    if scale.type_id not in FLOAT_DTYPES:
        return f"has a scale {scale.name!r} that is not F32, F16 or BF16"
    if scale.shape not in ((), (1,), weight.shape[:-2]):
        return (
            f"of shape {weight.shape} has a scale {scale.name!r} of shape {scale.shape}, "
            "which is neither one number nor one per matrix"
        )
    return None
