"""The optional float32 factor of a quantized array.

Values `[*leading, N, K]` have a scale `[*leading, n, c]`: one per matrix, per row or per FP8 tile.
It has the rank of the values, so that the two map and scan together.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxggml._core.qtype import QType

TILE = 128


def _tiles(size: int) -> int:
    return -(-size // TILE)


def normalize(scale: ArrayLike, shape: tuple[int, ...], qtype: QType) -> jax.Array:
    """Checks a user's scale for values of `shape`, and gives it their rank."""
    factor = jnp.asarray(scale, jnp.float32)
    leading, matrix = shape[:-2], shape[-2:]
    ones = (1,) * len(matrix)
    if factor.shape in ((), (1,)):
        return jnp.broadcast_to(factor, leading + ones)
    if factor.shape == leading:
        return factor.reshape(leading + ones)
    layouts = [leading + ones, (*shape[:-1], 1)]
    if qtype is QType.F8_E4M3:
        layouts.append(leading + tuple(map(_tiles, matrix)))
    if factor.shape not in layouts:
        allowed = ", ".join(map(str, dict.fromkeys([(), leading, *layouts])))
        raise ValueError(
            f"the scale of a {qtype} array of shape {shape} must have one of the shapes {allowed}, "
            f"got {factor.shape}"
        )
    return factor


def is_tiled(scale: jax.Array, rows: int) -> bool:
    return scale.shape[-1] > 1 or scale.shape[-2] not in (1, rows)


def of_rows(scale: jax.Array, ids: jax.Array, rows: int, k: int) -> jax.Array:
    """The factors `[len(ids), 1 or k]` of rows `ids`, counted through a stack `[G, rows, k]`."""
    rows_per_scale = TILE if is_tiled(scale, rows) else rows // scale.shape[-2]
    return of_values(scale[ids // rows, ids % rows // rows_per_scale], (ids.shape[0], k))


def of_values(scale: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The scale in a form that broadcasts against values of `shape`."""
    for axis, size in enumerate(shape):
        if scale.shape[axis] not in (1, size):
            scale = jax.lax.slice_in_dim(jnp.repeat(scale, TILE, axis), 0, size, axis=axis)
    return scale


def divide(values: jax.Array, factors: jax.Array) -> jax.Array:
    """What blocks with these factors hold for `values`."""
    return jnp.where(factors == 0, 0, values.astype(jnp.float32) / factors)


def index(scale: jax.Array, shape: tuple[int, ...], key: tuple[Any, ...]) -> jax.Array:
    """The scale of `values[key]`, for a key that names every axis and leaves the last one whole."""
    if len(shape) == 1:
        return scale[key]
    *leading_key, row_key, whole = key
    if is_tiled(scale, shape[-2]):
        return scale[(*leading_key, _whole_tiles(row_key, shape[-2]), whole)]
    if scale.shape[-2] == 1 and isinstance(row_key, slice):
        return scale[(*leading_key, whole, whole)]
    per_row = jnp.broadcast_to(scale, (*shape[:-1], 1))[key]
    if scale.size == 1 and per_row.ndim > 1:
        # Still one factor per matrix, which is the only kind that GGUF can store.
        return jnp.broadcast_to(scale.reshape(()), (*per_row.shape[:-2], 1, 1))
    return per_row


def _whole_tiles(row_key: object, rows: int) -> slice:
    if isinstance(row_key, slice):
        start, stop, step = row_key.indices(rows)
        if step == 1 and all(edge % TILE == 0 or edge == rows for edge in (start, stop)):
            return slice(_tiles(start), _tiles(stop))
    raise ValueError(
        f"this index would cut a {TILE}x{TILE} scale tile; slice the {rows} rows at multiples of "
        f"{TILE}, or use get_rows"
    )
