"""`QuantizedArray`: ggml blocks that behave as a JAX array."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import scales
from jaxggml._core.qtype import QType

# The operations behind three of its methods. They are built on this class, and add themselves here.
METHODS: dict[str, Callable[..., jax.Array]] = {}


class QuantizedArray:
    """Values `[*leading, N, K]` held as ggml blocks. A pytree with the leaves `data` and `scale`.

    Args:
        data: `uint8[*leading, N, row_bytes]`, byte for byte what a GGUF file holds.
        qtype: The block format, as a `QType` or its name.
        scale: A factor that every operation applies: a scalar, one per matrix (`[*leading]` or
            `[*leading, 1, 1]`), one per row (`[*leading, N, 1]`) or, for FP8, one per 128x128 tile.
    """

    __slots__ = ("_data", "_qtype", "_scale", "_transposed")
    __array_ufunc__ = None  # Makes NumPy hand `x @ w` over to __rmatmul__.

    _data: jax.Array
    _qtype: QType
    _scale: jax.Array | None
    _transposed: bool

    def __init__(self, data: ArrayLike, qtype: QType | str, scale: ArrayLike | None = None) -> None:
        qtype = QType(qtype)
        if not qtype.is_quantized:
            raise ValueError(f"QuantizedArray: {qtype} is not quantized; use a plain jax.Array")
        dtype = getattr(data, "dtype", type(data).__name__)
        if dtype != np.uint8:
            raise TypeError(f"QuantizedArray: data must be a uint8 array, got {dtype}")
        blocks = data if isinstance(data, jax.Array) else jax.device_put(data)
        if blocks.ndim == 0 or blocks.shape[-1] % qtype.block_bytes:
            raise ValueError(
                f"QuantizedArray: the last axis of {qtype} data must be a multiple of "
                f"{qtype.block_bytes} bytes, got shape {blocks.shape}"
            )
        self._data, self._qtype, self._transposed = blocks, qtype, False
        self._scale = None if scale is None else scales.normalize(scale, self.shape, qtype)

    @property
    def data(self) -> jax.Array:
        """The blocks, `uint8[*leading, N, row_bytes]`."""
        return self._data

    @property
    def qtype(self) -> QType:
        return self._qtype

    @property
    def scale(self) -> jax.Array | None:
        """The factor, `float32[*leading, n, c]`, if there is one."""
        return self._scale

    @property
    def transposed(self) -> bool:
        """Whether this is a `.mT` view, whose blocks run along the second axis from the end."""
        return self._transposed

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, row_bytes = self._data.shape
        if self._transposed and not outer:
            raise ValueError("QuantizedArray: vmap and scan cannot split a transposed matrix")
        k = row_bytes // self._qtype.block_bytes * self._qtype.block_size
        return (*outer[:-1], k, outer[-1]) if self._transposed else (*outer, k)

    @property
    def ndim(self) -> int:
        return self._data.ndim

    @property
    def nbytes(self) -> int:
        """Bytes held: the blocks and the scale."""
        return self._data.size + (0 if self._scale is None else 4 * self._scale.size)

    @property
    def mT(self) -> QuantizedArray:
        """A free view with the last two axes swapped, for `@` and `dequantize`."""
        if self.ndim < 2:
            raise ValueError(f"QuantizedArray.mT needs two axes or more, got shape {self.shape}")
        return _unflatten((self._qtype, not self._transposed), (self._data, self._scale))

    @property
    def T(self) -> QuantizedArray:
        """The transpose of a matrix, as a free view."""
        if self.ndim > 2:
            raise ValueError(f"QuantizedArray.T is for matrices, got shape {self.shape}; use .mT")
        return self.mT if self.ndim == 2 else self

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The values as a plain array."""
        return METHODS["dequantize"](self, dtype)

    def __matmul__(self, other: ArrayLike) -> jax.Array:
        return METHODS["matmul"](self, other)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        return METHODS["rmatmul"](other, self)

    def __getitem__(self, key: Any) -> QuantizedArray:
        if self._transposed:
            raise ValueError("QuantizedArray: a transposed view cannot be indexed; index it first")
        key = _spelled_out(key, self.shape)
        scale = None if self._scale is None else scales.index(self._scale, self.shape, key)
        return _unflatten((self._qtype, False), (self._data[key], scale))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[QuantizedArray]:
        # JAX clamps indices, so iteration through __getitem__ would never end.
        return (self[i] for i in range(len(self)))

    def __array__(self, *args: object, **kwargs: object) -> np.ndarray[Any, Any]:
        raise TypeError(f"{self!r} does not convert implicitly; call .dequantize()")

    def __repr__(self) -> str:
        if not hasattr(self._data, "shape") or not self._data.shape:
            # Tree utilities put any object in place of the leaves.
            return f"QuantizedArray({self._qtype}, data={self._data!r})"
        scale = "" if self._scale is None else f", scale={np.shape(self._scale)}"
        return f"QuantizedArray({self._qtype}, shape={self.shape}{scale})"


def _flatten(array: QuantizedArray) -> tuple[tuple[Any, Any], tuple[QType, bool]]:
    return (array._data, array._scale), (array._qtype, array._transposed)


def _flatten_with_keys(array: QuantizedArray) -> tuple[list[tuple[Any, Any]], tuple[QType, bool]]:
    leaves, static = _flatten(array)
    return list(zip(map(GetAttrKey, ("data", "scale")), leaves, strict=True)), static


def _unflatten(static: tuple[QType, bool], leaves: Iterable[Any]) -> QuantizedArray:
    array = object.__new__(QuantizedArray)
    array._qtype, array._transposed = static
    array._data, array._scale = leaves
    return array


jax.tree_util.register_pytree_with_keys(QuantizedArray, _flatten_with_keys, _unflatten, _flatten)


def _axes_taken(entry: Any) -> int:
    """How many axes one entry of an index consumes."""
    if entry is None or entry is Ellipsis or isinstance(entry, bool):
        return 0
    return int(entry.ndim) if getattr(entry, "dtype", None) == np.bool_ else 1


def _spelled_out(key: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """`key` with an entry for every axis. It must leave the last axis whole, and last."""
    entries: list[Any] = list(key) if isinstance(key, tuple) else [key]
    missing = len(shape) - sum(map(_axes_taken, entries))
    ellipses = [i for i, entry in enumerate(entries) if entry is Ellipsis]
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for a QuantizedArray of shape {shape}")
    if ellipses:
        at = ellipses[0]
        # Between two array indices, an ellipsis for no axis still moves their axes to the front.
        if missing or at + 2 >= len(entries):
            entries[at : at + 1] = [slice(None)] * missing
    else:
        entries += [slice(None)] * missing
    *outer, last = entries
    if not isinstance(last, slice) or last.indices(shape[-1]) != (0, shape[-1], 1):
        raise IndexError(
            f"the last axis of a QuantizedArray of shape {shape} is packed in blocks, so it "
            "cannot be indexed or moved; dequantize first"
        )
    return (*outer, slice(None))
