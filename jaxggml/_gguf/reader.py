"""`open_gguf` and the mapping that it returns."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxggml._core.array import QuantizedArray
from jaxggml._core.sharding import placement
from jaxggml._gguf.scales import find_scales, scale_problem
from jaxggml._gguf.splits import open_model
from jaxggml._gguf.storage import StoredTensor, spread

Shardings = Sharding | Callable[[str, tuple[int, ...]], Sharding | None] | None


class GGUFFile(Mapping[str, Any]):
    """The tensors of a GGUF model by name, read on demand. `open_gguf` makes one.

    Looking a name up puts that tensor on its devices. Nothing is cached, so a tensor's memory
    lasts as long as the caller keeps it.

    Attributes:
        metadata: The file's keys and values, in a form that `save_gguf` writes back unchanged.
    """

    metadata: dict[str, Any]

    def __init__(
        self, path: str | os.PathLike[str], *, sharding: Shardings = None, mmap: bool = False
    ) -> None:
        if not (sharding is None or isinstance(sharding, Sharding) or callable(sharding)):
            raise TypeError(
                "open_gguf: sharding must be a Sharding, such as a NamedSharding, or a function "
                f"that gives one, got {sharding!r}"
            )
        self._path, self._shardings = os.fsdecode(path), sharding
        self.metadata, self._stored = open_model(self._path, mapped=mmap)
        self._scales = find_scales(tensor.info for tensor in self._stored.values())
        folded = {s.name for w, s in self._scales.items() if scale_problem(w, s) is None}
        self._visible = {name: t for name, t in self._stored.items() if name not in folded}

    @jax.ensure_compile_time_eval()  # A lookup under jit reads the tensor just the same.
    def __getitem__(self, name: str) -> Any:
        tensor = self._visible[name]
        tensor.check()
        info = tensor.info
        if jax.dtypes.canonicalize_dtype(info.data_dtype) != info.data_dtype:
            # With x64 off, JAX would round these to 32 bits.
            return tensor.read()
        given = self._shardings
        sharding = given(name, info.shape) if callable(given) else given
        if sharding is not None:
            placement.check(f"open_gguf: tensor {name!r}", info.shape, info.qtype, sharding)
        scale, data = self._scale(tensor, sharding), tensor.to_device(sharding)
        if info.qtype is not None:
            return QuantizedArray(data, info.qtype, scale)
        # In float32, since the product may not fit the weight's own type.
        return data if scale is None else data.astype(jnp.float32) * scale

    def _scale(self, tensor: StoredTensor, sharding: Sharding | None) -> jax.Array | None:
        if (stored := self._scales.get(tensor.info)) is None:
            return None
        if problem := scale_problem(tensor.info, stored):
            raise tensor.error(problem)
        factors, shape = self._stored[stored.name].read().astype(np.float32), tensor.info.shape
        factors = np.broadcast_to(factors, shape[:-2] or (1,))
        factors = factors.reshape((*shape[:-2], *(1 for _ in shape[-2:])))
        if sharding is None:
            return jnp.asarray(factors)
        return spread(factors, placement.of_scale(sharding, factors.shape))

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.info.shape for name, tensor in self._visible.items()}

    def _placed(self, sharding: Shardings) -> "GGUFFile":
        """The same open file, whose tensors go elsewhere."""
        placed = copy.copy(self)
        placed._shardings = sharding
        return placed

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


def open_gguf(
    path: str | os.PathLike[str], *, sharding: Shardings = None, mmap: bool = False
) -> GGUFFile:
    """Opens a GGUF file and reads its header.

    Args:
        path: The file, or any shard of a split model.
        sharding: Where tensors go, or a function of a tensor's name and shape that says so. None
            is JAX's default device. Each process reads only the parts for its own devices.
        mmap: Whether arrays on the CPU use the file's pages in place, for a model that is larger
            than memory. The file must then not be written to while they live.

    Returns:
        A lazy mapping from names to tensors, with the file's keys in `.metadata`. A quantized
        tensor is a `QuantizedArray` that carries its `X.scale`. Any other is a `jax.Array`, times
        that scale, or a NumPy array if it has 64-bit values and JAX's x64 mode is off.

    Raises:
        GGUFError: The file is not GGUF 2 or 3, is damaged, or lacks a shard.
    """
    return GGUFFile(path, sharding=sharding, mmap=mmap)
