"""`get_rows`: decodes the chosen rows only."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxggml import _scale
from jaxggml._array import QuantizedArray
from jaxggml._formats.decode import decode
from jaxggml._ops import operands
from jaxggml._ops.operands import DType, Stack, Weights
from jaxggml._ops.primitive import Kernels, Operation, merge_batch, with_batch
from jaxggml._sharding import rules, sharded


def get_rows(
    w: Weights, ids: ArrayLike, *, axis: int | None = None, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """Decodes the entries `ids` of one axis of `w`, shaped as by `jnp.take`.

    Args:
        w: A table `[..., N, K]`.
        ids: Integers of any shape. One that is out of range, or negative, gives zeros.
        axis: Any axis but the last. Required if `w` has more than two.
        dtype: The result's type.
    """
    table = operands.as_weights("get_rows", "w", w)
    position = operands.row_axis("get_rows", table.shape, axis)
    dtype = operands.as_float_dtype("get_rows", dtype)
    rows: jax.Array = _get_rows(table, operands.as_ids("get_rows", ids), position, dtype)
    return rows


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
@sharded(rules.get_rows)
def _get_rows(w: QuantizedArray | jax.Array, ids: jax.Array, axis: int, dtype: DType) -> jax.Array:
    before, size, after = w.shape[:axis], w.shape[axis], w.shape[axis + 1 : -1]
    flat = ids.ravel()
    if before:
        flat = operands.offset_ids(jnp.broadcast_to(flat, (math.prod(before), ids.size)), size)
    if after:
        first = jnp.where((flat >= 0) & (flat < math.prod(before) * size), flat, -1)
        inner = math.prod(after)
        flat = first.reshape(-1, 1) * inner + jnp.arange(inner, dtype=jnp.int32)[None]
    rows = get_rows_p(Stack.of(w), flat.ravel(), dtype=operands.kernel_dtype(dtype))
    return rows.reshape(*before, *ids.shape, *after, w.shape[-1]).astype(dtype)


def _result(w: Stack, ids: jax.Array, *, dtype: DType) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*ids.shape, w.shape[2]), dtype)


def plain(w: Stack, ids: jax.Array, *, dtype: DType) -> jax.Array:
    count, rows, k = w.shape
    if count * rows == 0:
        return jnp.zeros((ids.shape[0], k), dtype)
    safe = jnp.clip(ids, 0, count * rows - 1)
    values = decode(w.data.reshape(count * rows, -1)[safe], w.qtype)
    if w.scale is not None:
        values *= _scale.of_rows(w.scale, safe, rows, k)
    return jnp.where((ids == safe)[:, None], values, 0).astype(dtype)


def _native(kernels: Kernels, w: Stack, ids: jax.Array, *, dtype: DType) -> Any:
    if w.qtype.block_size == 1:
        return plain(w, ids, dtype=dtype)  # A gather and a cast, which XLA fuses.
    result = _result(w, ids, dtype=dtype)
    return kernels.call("get_rows", result, ids, *jax.tree.leaves(w), type=w.qtype, parts=w.parts())


def _batch(size: int, batched: Any, w: Stack, ids: jax.Array, *, dtype: DType) -> jax.Array:
    ids = with_batch(size, batched[1], ids)
    if any(jax.tree.leaves(batched[0])):
        w = with_batch(size, batched[0], w)
        ids = operands.offset_ids(ids, math.prod(w.data.shape[1:3]))
        w = merge_batch(w)
    return get_rows_p(w, ids.ravel(), dtype=dtype).reshape(*ids.shape, w.shape[2])


# Takes ids `[n]` that count rows through the whole stack, and gives `[n, K]`.
get_rows_p = Operation("get_rows", result=_result, plain=plain, native=_native, batch=_batch)
