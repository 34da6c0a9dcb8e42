"""`open_gguf` and the mapping that it returns."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxggml._array import QuantizedArray
from jaxggml._gguf.scales import find_scales, scale_problem
from jaxggml._gguf.splits import open_model


class GGUFFile(Mapping[str, Any]):
    """The tensors of a GGUF model by name, read on demand. `open_gguf` makes one.

    Looking a name up puts that tensor on JAX's default device. Nothing is cached, so a tensor's
    memory lasts as long as the caller keeps it.

    Attributes:
        metadata: The file's keys and values, in a form that `save_gguf` writes back unchanged.
    """

    metadata: dict[str, Any]

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fsdecode(path)
        self.metadata, self._stored = open_model(self._path)
        self._scales = find_scales(tensor.info for tensor in self._stored.values())
        folded = {s.name for w, s in self._scales.items() if scale_problem(w, s) is None}
        self._visible = {name: t for name, t in self._stored.items() if name not in folded}

    def __getitem__(self, name: str) -> Any:
        tensor = self._visible[name]
        tensor.check()
        info = tensor.info
        if jax.dtypes.canonicalize_dtype(info.data_dtype) != info.data_dtype:
            # With x64 off, JAX would round these to 32 bits.
            return tensor.view()
        if info.qtype is None:
            return tensor.to_device()
        scale = None
        if scale_info := self._scales.get(info):
            if problem := scale_problem(info, scale_info):
                raise tensor.error(problem)
            scale = jax.device_put(self._stored[scale_info.name].view().astype(np.float32))
        return QuantizedArray(tensor.to_device(), info.qtype, scale)

    def __iter__(self) -> Iterator[str]:
        return iter(self._visible)

    def __len__(self) -> int:
        return len(self._visible)

    # Mapping's own versions of these two would load tensors.
    def __contains__(self, name: object) -> bool:
        return name in self._visible

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<GGUFFile {self._path!r}: {len(self)} tensors, {len(self.metadata)} keys>"


def open_gguf(path: str | os.PathLike[str]) -> GGUFFile:
    """Maps a GGUF file into memory and reads its header.

    Args:
        path: The file, or any shard of a split model.

    Returns:
        A lazy mapping from names to tensors, with the file's keys in `.metadata`. A quantized
        tensor is a `QuantizedArray` that carries its `X.scale`. Any other is a `jax.Array`, or a
        NumPy array if it has 64-bit values and JAX's x64 mode is off.

    Raises:
        GGUFError: The file is not GGUF 2 or 3, is damaged, or lacks a shard.
    """
    return GGUFFile(path)
