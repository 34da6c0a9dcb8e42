"""Where `save_gguf` gets tensors: first all their descriptions, then their bytes in that order."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxggml._core.array import QuantizedArray
from jaxggml._core.qtype import QType
from jaxggml._gguf.layout import MAX_DIMENSIONS, PLAIN_DTYPES, TensorInfo
from jaxggml._gguf.reader import GGUFFile
from jaxggml._gguf.scales import find_scales, scale_name, scale_problem

# ggml keeps a name and its terminating zero in 64 bytes.
_MAX_NAME_BYTES = 63
_TYPE_IDS = {
    **{dtype: type_id for type_id, dtype in PLAIN_DTYPES.items()},
    np.dtype(jnp.float8_e4m3fn): int(QType.F8_E4M3),
}

Chunks = Iterable[NDArray[np.uint8]]


class Source(Protocol):
    infos: list[TensorInfo]

    def contents(self) -> Iterator[Chunks]: ...


class FileSource:
    """An open file's tensors as they are stored, scales included. No device is involved."""

    def __init__(self, file: GGUFFile) -> None:
        self._tensors = list(file._stored.values())
        for tensor in self._tensors:
            tensor.check()
        self.infos = [tensor.info for tensor in self._tensors]

    def contents(self) -> Iterator[Chunks]:
        return (tensor.chunks() for tensor in self._tensors)


class ArraySource:
    """A mapping of arrays. It is walked twice and never held, so that a lazy one streams."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._tensors = tensors
        self.infos = [info for info, _ in self._walk()]
        names = set()
        for info in self.infos:
            _check_fits_ggml(info)
            if info.name in names:
                raise ValueError(
                    f"save_gguf: {info.name!r} is given as a tensor and as its weight's scale"
                )
            names.add(info.name)
        for weight, scale in find_scales(self.infos).items():
            if problem := scale_problem(weight, scale):
                raise ValueError(f"save_gguf: tensor {weight.name!r} {problem}")

    def contents(self) -> Iterator[Chunks]:
        for announced, (info, array) in zip(self.infos, self._walk(), strict=True):
            if info != announced:
                raise ValueError(f"save_gguf: tensor {announced.name!r} changed during the write")
            yield [_host_bytes(array)]

    def _walk(self) -> Iterator[tuple[TensorInfo, Any]]:
        for name, tensor in self._tensors.items():
            if not isinstance(name, str):
                raise TypeError(f"save_gguf: a tensor's name must be a string, not {name!r}")
            if not isinstance(tensor, QuantizedArray):
                yield _describe_plain(name, tensor), tensor
                continue
            if tensor.transposed:
                raise ValueError(
                    f"save_gguf: tensor {name!r} is a transposed view, and GGUF holds blocks "
                    "along the last axis only; save its .mT instead"
                )
            yield TensorInfo(name, int(tensor.qtype), tensor.shape), tensor.data
            if tensor.scale is not None:
                yield _describe_scale(name, tensor.shape, tensor.scale.shape), tensor.scale


def _describe_plain(name: str, array: object) -> TensorInfo:
    if not isinstance(array, jax.Array | np.ndarray | np.generic):
        raise TypeError(
            f"save_gguf: tensor {name!r} must be a QuantizedArray or a JAX or NumPy array, "
            f"not {type(array).__name__}"
        )
    if array.dtype not in _TYPE_IDS:
        raise TypeError(
            f"save_gguf: tensor {name!r} has dtype {array.dtype}; "
            f"GGUF has {', '.join(map(str, _TYPE_IDS))}"
        )
    return TensorInfo(name, _TYPE_IDS[array.dtype], array.shape)


def _describe_scale(name: str, shape: tuple[int, ...], scale_shape: tuple[int, ...]) -> TensorInfo:
    if any(size != 1 for size in scale_shape[-2:]):
        raise ValueError(
            f"save_gguf: tensor {name!r} of shape {shape} has a scale of shape {scale_shape}, "
            "but GGUF holds one scale per matrix, not per row or tile"
        )
    stored_name = scale_name(name)
    if stored_name is None:
        raise ValueError(
            f"save_gguf: tensor {name!r} has a scale, which GGUF holds only "
            "for names that end in '.weight'"
        )
    return TensorInfo(stored_name, int(QType.F32), scale_shape[:-2] or (1,))


def _check_fits_ggml(info: TensorInfo) -> None:
    what = f"save_gguf: tensor {info.name!r}"
    if len(info.name.encode("utf-8", "surrogateescape")) > _MAX_NAME_BYTES:
        raise ValueError(f"{what} has a name longer than ggml's limit of {_MAX_NAME_BYTES} bytes")
    if len(info.shape) > MAX_DIMENSIONS:
        raise ValueError(f"{what} has shape {info.shape}; GGUF holds {MAX_DIMENSIONS} dimensions")
    if info.type_problem:
        raise ValueError(f"{what} {info.type_problem}")


def _host_bytes(array: Any) -> NDArray[np.uint8]:
    if isinstance(array, jax.Array):
        # JAX keeps a fetched host copy for as long as the array lives, so fetch a duplicate.
        array = jax.device_put(array, may_alias=False)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
