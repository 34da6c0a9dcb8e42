"""The convention that `X.scale` multiplies the tensor `X.weight`."""

from collections.abc import Iterable

from jaxggml._core.qtype import FLOAT_DTYPES
from jaxggml._gguf.layout import TensorInfo


def scale_name(weight_name: str) -> str | None:
    stem, dot, suffix = weight_name.rpartition(".")
    return f"{stem}.scale" if dot and suffix == "weight" else None


def find_scales(infos: Iterable[TensorInfo]) -> dict[TensorInfo, TensorInfo]:
    """Maps each weight that has a scale beside it to that scale.

    Beside floats, a tensor that cannot be such a scale is something else, such as a norm's gain.
    """
    by_name: dict[str | None, TensorInfo] = {info.name: info for info in infos}
    return {
        info: scale
        for info in by_name.values()
        if (scale := by_name.get(scale_name(info.name))) is not None
        and (
            info.qtype is not None
            or (info.type_id in FLOAT_DTYPES and not scale_problem(info, scale))
        )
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
