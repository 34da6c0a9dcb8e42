"""Checks users' operands and brings them to the form that the primitives take."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxggml._array import QuantizedArray
from jaxggml._ops import symbolic
from jaxggml._qtype import FLOAT_DTYPES, QType

Weights = QuantizedArray | jax.Array | np.ndarray[Any, Any]
DType = np.dtype[Any]
Tree = TypeVar("Tree")

MAX_INDEX = 2**31 - 1
_FLOAT_QTYPES = {dtype: qtype for qtype, dtype in FLOAT_DTYPES.items()}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """G matrices of N rows: `data[G, N, row_bytes or K]`, `scale[G, n, c]` and `bias[G, N]`."""

    data: jax.Array
    scale: jax.Array | None
    bias: jax.Array | None
    qtype: QType = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, w: QuantizedArray | jax.Array, bias: jax.Array | None = None) -> Stack:
        """Folds the leading axes of checked weights into one."""
        if bias is not None:
            bias = jnp.broadcast_to(bias, w.shape[:-1]).reshape(
                math.prod(w.shape[:-2]), w.shape[-2]
            )
        if isinstance(w, QuantizedArray):
            return cls(fold(w.data), None if w.scale is None else fold(w.scale), bias, w.qtype)
        if w.dtype == jnp.float8_e4m3fn:
            return cls(fold(w), None, bias, QType.F8_E4M3)  # As floats, which have a gradient.
        w = w.astype(kernel_dtype(w.dtype))
        return cls(fold(w), None, bias, _FLOAT_QTYPES[w.dtype])

    @property
    def shape(self) -> tuple[int, int, int]:
        count, rows, width = self.data.shape
        if self.qtype.is_quantized:
            width = width // self.qtype.block_bytes * self.qtype.block_size
        return count, rows, width

    def parts(self) -> int:
        """Tells a handler which of the three leaves are among a call's operands."""
        return 1 | (self.scale is not None) << 1 | (self.bias is not None) << 2


def as_blocks(operands: Tree) -> Tree:
    """Views each stack of FP8 floats as bytes, which XLA moves without widening them."""

    def view(node: Any) -> Any:
        if isinstance(node, Stack) and node.data.dtype == jnp.float8_e4m3fn:
            return dataclasses.replace(node, data=node.data.view(jnp.uint8))
        return node

    viewed: Tree = jax.tree.map(view, operands, is_leaf=lambda node: isinstance(node, Stack))
    return viewed


def fold(x: jax.Array) -> jax.Array:
    """`x` as a stack of matrices."""
    return x.reshape(math.prod(x.shape[:-2]), *(1, *x.shape)[-2:])


def qtype_of(w: QuantizedArray | jax.Array) -> QType | None:
    """The format that `w` is stored in, unless it is a float type that ggml lacks."""
    if isinstance(w, QuantizedArray):
        return w.qtype
    return QType.F8_E4M3 if w.dtype == jnp.float8_e4m3fn else _FLOAT_QTYPES.get(w.dtype)


def kernel_dtype(dtype: DTypeLike) -> DType:
    """The type that kernels read or write for `dtype`: itself if they can, or else float32."""
    return np.dtype(dtype) if np.dtype(dtype) in _FLOAT_QTYPES else np.dtype(np.float32)


def for_kernels(arrays: Tree) -> Tree:
    """Casts floats of a type that no kernel reads."""
    cast: Tree = jax.tree.map(lambda x: x.astype(kernel_dtype(x.dtype)), arrays)
    return cast


def as_floats(op: str, name: str, x: object) -> jax.Array:
    if isinstance(x, QuantizedArray):
        raise TypeError(f"{op}: {name} must be a float array, got {x!r}")
    array = jnp.asarray(x)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{op}: {name} must be a float array, got {array.dtype}{list(array.shape)}")
    return array


def as_float_dtype(op: str, dtype: DTypeLike) -> DType:
    canonical: DType = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if not jnp.issubdtype(canonical, jnp.floating) or canonical.itemsize < 2:
        raise TypeError(
            f"{op}: the result must be a float type of 16 bits or more, got {canonical}"
        )
    return canonical


def result_dtype(op: str, x: jax.Array, preferred: DTypeLike | None) -> DType:
    return as_float_dtype(op, x.dtype if preferred is None else preferred)


def as_weights(op: str, name: str, w: Weights) -> QuantizedArray | jax.Array:
    if not isinstance(w, QuantizedArray):
        return as_floats(op, name, w)
    if w.transposed:
        raise ValueError(
            f"{op}: {name} is a transposed view of shape {w.shape}; pass it without .T"
        )
    check_whole_blocks(op, name, w)
    return w


def check_whole_blocks(op: str, name: str, w: QuantizedArray) -> None:
    """shard_map cuts the bytes wherever it is told to."""
    if w.data.shape[-1] % w.qtype.block_bytes:
        raise ValueError(
            f"{op}: the rows of {name} have {w.data.shape[-1]} bytes, which cuts a block; "
            f"K splits only between {w.qtype} blocks of {w.qtype.block_size} values"
        )


def as_ids(op: str, ids: ArrayLike, name: str = "ids", lowest: int = -1) -> jax.Array:
    """int32 ids. Those past its range stay out of range, where a cast would wrap them back in."""
    array = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    if not jnp.issubdtype(array.dtype, jnp.integer) and array.size:
        raise TypeError(f"{op}: {name} must be integers, got {array.dtype}{list(array.shape)}")
    if array.dtype.itemsize > 4 or array.dtype == np.uint32:
        array = array.clip(lowest if array.dtype.kind == "i" else 0, MAX_INDEX)
    return jnp.asarray(array, jnp.int32)


def per_sequence(op: str, name: str, numbers: ArrayLike, sequences: int) -> jax.Array:
    """Offsets or lengths, as `int32[1]` or `int32[sequences]`."""
    array = as_ids(op, numbers, name, lowest=-MAX_INDEX)
    if array.shape not in ((), (1,), (sequences,)):
        raise ValueError(f"{op}: {name} must be a scalar or [{sequences}], got {array.shape}")
    return array.ravel()


def row_axis(op: str, shape: tuple[int, ...], axis: int | None) -> int:
    """The axis that ids address in a table of `shape`, counted from the front."""
    if axis is None and len(shape) > 2:
        raise ValueError(f"{op}: w has shape {shape}, so axis is required")
    axis = axis or 0
    if not 0 <= (position := axis + len(shape) * (axis < 0)) < len(shape) - 1:
        raise ValueError(f"{op}: axis {axis} is not one before the last of shape {shape}")
    if symbolic.exceeds(math.prod(shape[:-1]), MAX_INDEX - 1):
        raise ValueError(f"{op}: w of shape {shape} has 2**31 rows or more")
    return position


def offset_ids(ids: jax.Array, limit: int) -> jax.Array:
    """Makes `ids[b]` address the b-th of several concatenated tables of `limit` entries."""
    table = jax.lax.broadcasted_iota(jnp.int32, ids.shape, 0)
    return jnp.where((ids >= 0) & (ids < limit), table * limit + ids, -1)
