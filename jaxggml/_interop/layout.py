"""Rules for the primitives that move, retype or select a weight's values."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxggml._core.array import QuantizedArray
from jaxggml._core.checks import as_ids
from jaxggml._interop import meshes
from jaxggml._interop.view import NeedsValues, View, regroup
from jaxggml._ops.get_rows import get_rows

# Each rule takes the type of the first result, and then the primitive's operands and parameters.


def _same(result: Any, w: View, **_: Any) -> View:
    return w


def _cast(result: Any, w: View, **_: Any) -> View:
    if not jnp.issubdtype(result.dtype, jnp.floating) or result.dtype.itemsize < 2:
        raise NeedsValues(f"casts to {result.dtype}")
    return dataclasses.replace(w, dtype=result.dtype)


def _stop_gradient(result: Any, w: View) -> View:
    return lax.stop_gradient(w)


def _barrier(result: Any, *operands: Any) -> Any:
    return lax.optimization_barrier(operands)


def _vary(result: Any, w: View, *, axes: Any, **_: Any) -> Any:
    return lax.pcast(w, axes, to="varying")


def _transpose(result: Any, w: View, *, permutation: Sequence[int]) -> View:
    return w.transpose(permutation)


def _reshape(result: Any, w: View, *, dimensions: Sequence[int] | None, **_: Any) -> View:
    return (w if dimensions is None else w.transpose(dimensions)).reshape(result.shape)


def _squeeze(result: Any, w: View, **_: Any) -> View:
    return w.reshape(result.shape)


def _broadcast(result: Any, w: View, *, broadcast_dimensions: Sequence[int], **_: Any) -> View:
    if result.size != math.prod(w.shape):
        raise NeedsValues("repeats the weight")
    return w.transpose(np.argsort(broadcast_dimensions)).reshape(result.shape)


def _row_or_view(w: View) -> View | jax.Array:
    """Taking one row is a lookup, whose result is an activation."""
    return w if w.rows else w.dequantize()


def _slice(
    result: Any, w: View, *, start_indices: Any, limit_indices: Any, strides: Any
) -> View | jax.Array:
    keys = map(slice, start_indices, limit_indices, strides or itertools.repeat(1))
    for axis, key in enumerate(keys):
        if result.shape[axis] != w.shape[axis]:
            w = w.index(axis, key)
    return _row_or_view(w)


def _dynamic_slice(result: Any, w: View, *starts: jax.Array, **_: Any) -> View | jax.Array:
    for axis, (size, start) in enumerate(zip(result.shape, starts, strict=True)):
        if size != w.shape[axis]:
            ids = jnp.arange(w.shape[axis], dtype=jnp.int32)
            w = w.index(axis, lax.dynamic_slice(ids, [start], [size], allow_negative_indices=False))
    return _row_or_view(w)


def _split(result: Any, w: View, *, sizes: Sequence[int], axis: int) -> list[View]:
    edges = itertools.accumulate(map(int, sizes), initial=0)
    if 0 in sizes:
        raise NeedsValues("has an empty result")
    return [w.index(axis, slice(*pair)) for pair in itertools.pairwise(edges)]


def _unstack(result: Any, w: View, *, axis: int) -> list[View | jax.Array]:
    pieces = _split(result, w, sizes=[1] * w.shape[axis], axis=axis)
    return [_row_or_view(piece.reshape(result.shape)) for piece in pieces]


def _gather(
    result: Any,
    w: View,
    indices: jax.Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> View | jax.Array:
    """A lookup along one axis. Rows are decoded; whole matrices, such as experts, stay blocks."""
    numbers, axes = dimension_numbers, range(len(w.axes))
    cut = [axis for axis in axes if slice_sizes[axis] != w.shape[axis]]
    if len(cut) != 1 or slice_sizes[cut[0]] != 1 or numbers.operand_batching_dims:
        raise NeedsValues("is not a lookup along one axis")
    (axis,) = cut
    ids, inside = _entries(indices, numbers.start_index_map, axis, w.shape[axis])
    fills = mode == lax.GatherScatterMode.FILL_OR_DROP

    # The result is first made with the ids' axes in front.
    places = [a for a in range(result.ndim) if a not in numbers.offset_dims]
    places += numbers.offset_dims
    shape, order = [result.shape[a] for a in places], np.argsort(places).tolist()
    others = [a for a in axes if a != axis]
    if set(w.rows) == set(w.axes[axis]):
        rows = meshes.on_own_mesh(
            lambda ids: get_rows(w.arranged(w.axes[axis]), ids, dtype=w.dtype), w, ids
        )
        if fills:
            rows = jnp.where(inside[..., None], rows, jnp.asarray(fill_value, w.dtype))
        rows = regroup(rows, [w.columns], [w.axes[a] for a in others])
        return rows.reshape(shape).transpose(order)
    if not all(isinstance(size, int) for size in ids.shape):
        raise NeedsValues("looks up a symbolic number of matrices")
    chosen: View = meshes.on_current_mesh(w).index(axis, ids.ravel())
    if fills:
        chosen = _fill(chosen, axis, ~inside.ravel(), fill_value)
    return chosen.transpose([axis, *others]).reshape(shape).transpose(order)


def _entries(
    indices: jax.Array, indexed: Sequence[int], axis: int, size: int
) -> tuple[jax.Array, jax.Array]:
    """A gather's clamped ids along `axis`, and which slices lie inside the array without that."""
    starts = dict(zip(indexed, jnp.unstack(as_ids("quantized", indices), axis=-1), strict=True))
    if axis not in starts:
        raise NeedsValues("is not a lookup along one axis")
    ids = starts[axis].clip(0, size - 1)
    inside = [start == (ids if a == axis else 0) for a, start in starts.items()]
    return ids, functools.reduce(jnp.logical_and, inside)


def _fill(w: View, axis: int, missing: jax.Array, value: Any) -> View:
    """Fills entries of `axis` through their scale."""
    if value != 0 and not math.isnan(value):
        raise NeedsValues(f"fills matrices with {value}")
    w, at = w.isolate(axis)
    missing = missing.reshape(-1, *[1] * (-1 - at))
    ones = jnp.ones((*w.stored.shape[:-2], 1, 1), jnp.float32)
    scale = jnp.where(missing, float(value), ones if w.stored.scale is None else w.stored.scale)
    return dataclasses.replace(w, stored=QuantizedArray(w.stored.data, w.stored.qtype, scale))


RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "convert_element_type": _cast,
    "copy": _same,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "name": _same,
    "optimization_barrier": _barrier,
    "pvary": _vary,
    "reshape": _reshape,
    "reshard": meshes.reshard,
    "sharding_constraint": _same,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stop_gradient": _stop_gradient,
    "transpose": _transpose,
    "unstack": _unstack,
}
