"""Writes rows to a table in plain JAX, so that the last of equal ids wins."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import lax


def _without_repeats(ids: jax.Array, size: int) -> jax.Array:
    """`ids`, with `size` in place of each one that a later one overwrites."""
    ordered, order = lax.sort_key_val(ids, lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1))
    repeated = jnp.diff(ordered, append=size) == 0
    return lax.sort_key_val(order, jnp.where(repeated, size, ordered))[1]


def places(ids: jax.Array, size: int, shape: tuple[int, ...], distinct: bool) -> jax.Array:
    """An id for each row, as `scatter` takes them: `size` for one that writes nothing."""
    ids = jnp.where((ids >= 0) & (ids < size), ids, size)
    if not distinct and ids.shape[-1] != 1:
        ids = _without_repeats(ids, size)
    return jnp.broadcast_to(ids, shape)


def indices(shape: tuple[int, ...]) -> list[jax.Array]:
    """`jnp.indices` in its sparse form, which refuses a symbolic shape."""
    axes = range(len(shape))
    return [
        lax.expand_dims(lax.iota(jnp.int32, shape[i]), [*axes[:i], *axes[i + 1 :]]) for i in axes
    ]


def scatter(data: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    key = (*indices(ids.shape)[:-1], ids)
    return data.at[key].set(rows, mode="drop", unique_indices=True)


def one_by_one(data: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    kept = ids < data.shape[ids.ndim - 1]
    written = jnp.argwhere(kept, size=ids.size).astype(jnp.int32)

    def write(step: jax.Array, data: jax.Array) -> jax.Array:
        place = tuple(written[step])
        corner = [*place[:-1], ids[place], *jnp.zeros(data.ndim - ids.ndim, jnp.int32)]
        return lax.dynamic_update_slice(data, jnp.expand_dims(rows[place], range(ids.ndim)), corner)

    result: jax.Array = lax.fori_loop(0, kept.sum(), write, data)
    return result


def row_numbers(place: tuple[jax.Array, ...], shape: tuple[int, ...]) -> jax.Array:
    """`jnp.ravel_multi_index` with clipping, which refuses a symbolic shape."""
    clipped = [jnp.clip(index, 0, size - 1) for index, size in zip(place, shape, strict=True)]
    steps = (index * math.prod(shape[i + 1 :]) for i, index in enumerate(clipped))
    return sum(steps, jnp.array(0, jnp.int32))
