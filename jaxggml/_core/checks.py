"""Checks users' operands, and brings them to the types that the operations take."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import symbolic
from jaxggml._core.array import QuantizedArray
from jaxggml._core.stack import DType

Weights = QuantizedArray | jax.Array | np.ndarray[Any, Any]
PrecisionLike = str | lax.Precision | None

MAX_INDEX = 2**31 - 1


@functools.cache
def _is_float(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def as_floats(op: str, name: str, x: object) -> jax.Array:
    if isinstance(x, QuantizedArray):
        raise TypeError(f"{op}: {name} must be a float array, got {x!r}")
    array = x if isinstance(x, jax.Array) else jnp.asarray(x)
    if not _is_float(array.dtype):
        raise TypeError(f"{op}: {name} must be a float array, got {array.dtype}{list(array.shape)}")
    return array


def as_float_dtype(op: str, dtype: DTypeLike) -> DType:
    canonical: DType = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if not _is_float(canonical) or canonical.itemsize < 2:
        raise TypeError(
            f"{op}: the result must be a float type of 16 bits or more, got {canonical}"
        )
    return canonical


def result_dtype(op: str, x: jax.Array, preferred: DTypeLike | None) -> DType:
    return as_float_dtype(op, x.dtype if preferred is None else preferred)


def as_constant(op: str, name: str, value: float, lowest: float = -math.inf) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{op}: {name} must be a static number, got a traced one")
    number = float(value)
    if not abs(number) <= float(np.finfo(np.float32).max):
        raise ValueError(f"{op}: {name} must be finite in float32, got {number}")
    if number < lowest:
        raise ValueError(f"{op}: {name} must be at least {lowest}, got {number}")
    return number


def is_exact(op: str, precision: PrecisionLike) -> bool:
    """Whether nothing may be rounded. Any precision above the default counts as the highest."""
    if precision is None:
        return jax.default_matmul_precision.value not in (None, "default", "bfloat16")
    try:
        return lax.Precision(precision) is not lax.Precision.DEFAULT
    except ValueError:
        raise ValueError(f"{op}: precision must be None or 'highest', got {precision!r}") from None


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
