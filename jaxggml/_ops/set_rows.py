"""`set_rows`: encodes rows, and writes them in place."""

from __future__ import annotations

import functools
import math
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxggml import _native, _scale
from jaxggml._array import QuantizedArray
from jaxggml._formats.encode import encode
from jaxggml._ops import operands, symbolic
from jaxggml._ops.operands import Weights
from jaxggml._ops.primitive import Kernels, Operation, with_batch, workspace
from jaxggml._ops.quantize import check_writable, kernels_can_encode
from jaxggml._qtype import QType
from jaxggml._sharding import rules, sharded

Table = QuantizedArray | jax.Array


@overload
def set_rows(
    w: QuantizedArray, ids: ArrayLike, rows: ArrayLike, *, axis: int | None = None
) -> QuantizedArray: ...
@overload
def set_rows(
    w: jax.Array | np.ndarray[Any, Any], ids: ArrayLike, rows: ArrayLike, *, axis: int | None = None
) -> jax.Array: ...
def set_rows(w: Weights, ids: ArrayLike, rows: ArrayLike, *, axis: int | None = None) -> Table:
    """`w` with the entries `ids` of one axis replaced by `rows`, encoded as `quantize` would.

    It writes in place under `jax.jit`, if `w` is donated or has no other use.

    Args:
        w: A table or a cache, in a type that `empty_cache` takes. Its scale stays as it is, and
            the blocks hold `rows / scale`.
        ids: `[n]`, or `[*w.shape[:axis], n]` to give each sequence its own. One that is out of
            range, or negative, writes nothing. Of equal ones, the last wins.
        rows: Floats of the shape of `w`, but with n entries along `axis`.
        axis: Any axis but the last. Required if `w` has more than two.
    """
    table = operands.as_weights("set_rows", "w", w)
    position = operands.row_axis("set_rows", table.shape, axis)
    if isinstance(table, QuantizedArray):
        check_writable("set_rows", table.shape, table.qtype)
    chosen, values = operands.as_ids("set_rows", ids), operands.as_floats("set_rows", "rows", rows)
    before, after = table.shape[:position], table.shape[position + 1 :]
    context = f"for axis {position} of w {table.shape}"
    if chosen.ndim == 0 or chosen.shape[:-1] not in ((), before):
        allowed = " or ".join({"[n]": 0, f"[{', '.join(map(str, (*before, 'n')))}]": 0})
        raise ValueError(f"set_rows: ids must be {allowed} {context}, got {chosen.shape}")
    if values.shape != (expected := (*before, chosen.shape[-1], *after)):
        raise ValueError(
            f"set_rows: rows must have shape {expected} {context} and ids {chosen.shape}, "
            f"got {values.shape}"
        )
    result: Table = _set_rows(table, chosen, values, position)
    return result


@functools.partial(jax.jit, static_argnums=3, inline=True)
@sharded(rules.set_rows)
def _set_rows(w: Table, ids: jax.Array, rows: jax.Array, axis: int) -> Table:
    return with_data(w, set_rows_p(w, ids, rows, axis=axis))


def with_data(w: Table, data: jax.Array) -> Table:
    return QuantizedArray(data, w.qtype, w.scale) if isinstance(w, QuantizedArray) else data


def data_and_scale(w: Table) -> tuple[jax.Array, jax.Array | None]:
    return (w.data, w.scale) if isinstance(w, QuantizedArray) else (w, None)


def _result(w: Table, ids: jax.Array, rows: jax.Array, **static: Any) -> jax.ShapeDtypeStruct:
    data, _ = data_and_scale(w)
    return jax.ShapeDtypeStruct(data.shape, data.dtype)


def _without_repeats(ids: jax.Array, size: int) -> jax.Array:
    """`ids`, with `size` in place of each one that writes nothing."""
    ids = jnp.where((ids >= 0) & (ids < size), ids, size)
    if ids.shape[-1] == 1:
        return ids
    ordered, order = lax.sort_key_val(ids, lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1))
    repeated = jnp.diff(ordered, append=size) == 0
    return lax.sort_key_val(order, jnp.where(repeated, size, ordered))[1]


def places(ids: jax.Array, size: int, shape: tuple[int, ...]) -> jax.Array:
    """An id for each row, as `scatter` takes them."""
    return jnp.broadcast_to(_without_repeats(ids, size), shape)


def _indices(shape: tuple[int, ...]) -> list[jax.Array]:
    """`jnp.indices` in its sparse form, which refuses a symbolic shape."""
    axes = range(len(shape))
    return [
        lax.expand_dims(lax.iota(jnp.int32, shape[i]), [*axes[:i], *axes[i + 1 :]]) for i in axes
    ]


def scatter(data: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    key = (*_indices(ids.shape)[:-1], ids)
    return data.at[key].set(rows, mode="drop", unique_indices=True)


def _one_by_one(data: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    kept = ids < data.shape[ids.ndim - 1]
    written = jnp.argwhere(kept, size=ids.size).astype(jnp.int32)

    def write(step: jax.Array, data: jax.Array) -> jax.Array:
        place = tuple(written[step])
        corner = [*place[:-1], ids[place], *jnp.zeros(data.ndim - ids.ndim, jnp.int32)]
        return lax.dynamic_update_slice(data, jnp.expand_dims(rows[place], range(ids.ndim)), corner)

    result: jax.Array = lax.fori_loop(0, kept.sum(), write, data)
    return result


def _row_numbers(place: tuple[jax.Array, ...], shape: tuple[int, ...]) -> jax.Array:
    """`jnp.ravel_multi_index` with clipping, which refuses a symbolic shape."""
    clipped = [jnp.clip(index, 0, size - 1) for index, size in zip(place, shape, strict=True)]
    steps = (index * math.prod(shape[i + 1 :]) for i, index in enumerate(clipped))
    return sum(steps, jnp.array(0, jnp.int32))


def _plain(
    w: Table, ids: jax.Array, rows: jax.Array, *, axis: int, fitted: bool = False
) -> jax.Array:
    data, scale = data_and_scale(w)
    if ids.size == 0:
        return data
    ids = places(ids, w.shape[axis], rows.shape[: axis + 1])
    if scale is not None:
        numbers = _indices(rows.shape[:-1])
        entries = jnp.expand_dims(ids, range(axis + 1, rows.ndim - 1))
        place = (*numbers[:axis], entries, *numbers[axis + 1 :])
        targets = _row_numbers(place, w.shape[:-1]).ravel()
        factors = _scale.of_rows(operands.fold(scale), targets, *w.shape[-2:])
        rows = _scale.divide(rows, factors.reshape(*rows.shape[:-1], -1))
    qtype = operands.qtype_of(w)
    if qtype is not None and qtype.is_quantized:
        rows = lax.bitcast_convert_type(encode(rows, qtype, fitted), data.dtype)
    rows = rows.astype(data.dtype)
    if data.dtype in (jnp.bfloat16, jnp.float8_e4m3fn):
        # To scatter these types, XLA's CPU backend widens the whole array.
        result: jax.Array = lax.platform_dependent(
            data, ids, rows, cpu=_one_by_one, default=scatter
        )
        return result
    return scatter(data, ids, rows)


def _native_call(
    kernels: Kernels, w: Table, ids: jax.Array, rows: jax.Array, *, axis: int, fitted: bool = False
) -> Any:
    (data, scale), qtype = data_and_scale(w), operands.qtype_of(w)
    # The CUDA kernel's scratch follows from the number of writes.
    unsized = kernels.platform == "cuda" and symbolic.is_symbolic(ids.shape[-1])
    if qtype is None or unsized or fitted or not kernels_can_encode(rows):
        return _plain(w, ids, rows, axis=axis, fitted=fitted)
    if qtype in (QType.F16, QType.BF16) and rows.dtype == jnp.float64:
        rows = rows.astype(data.dtype)  # By way of float32, they would be rounded twice.
    writes = ids.shape[-1]
    lists = ids.reshape(-1, writes)
    needed = functools.partial(_native.set_rows_workspace_bytes, writes=writes)
    scratch = symbolic.scratch_bytes(needed, lists.shape[0]) if kernels.platform == "cuda" else 0
    return kernels.call(
        "set_rows",
        (_result(w, ids, rows, axis=axis), workspace(scratch)),
        data,  # In its own shape and type: XLA may copy a view.
        lists,
        operands.for_kernels(rows).reshape(math.prod(w.shape[:axis]), writes, -1, w.shape[-1]),
        *([] if scale is None else [operands.fold(scale)]),
        in_place=1,
        type=qtype,
    )[0]


def _batch(
    size: int, batched: Any, w: Table, ids: jax.Array, rows: jax.Array, *, axis: int, **static: Any
) -> Any:
    w, rows = with_batch(size, (batched[0], batched[2]), (w, rows))
    if batched[1] or ids.ndim > 1:
        ids = with_batch(size, batched[1], ids)
        ids = jnp.expand_dims(ids, range(1, axis + 3 - ids.ndim))
        ids = jnp.broadcast_to(ids, rows.shape[: axis + 2])
    return set_rows_p(w, ids, rows, axis=axis + 1, **static)


# Takes the operands of `set_rows`, and gives the new blocks, without the scale. `fitted` is for
# `rope_store`'s plain form.
set_rows_p = Operation("set_rows", result=_result, plain=_plain, native=_native_call, batch=_batch)
