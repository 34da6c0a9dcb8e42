"""Routing in plain JAX: sorts the chosen experts, and takes their tokens a tile at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core import symbolic
from jaxggml._core.symbolic import ceil_div

MOST_TILE_TOKENS = 1024
_GUESSED_TILE_TOKENS = 32  # For a symbolic batch.


class Slots(NamedTuple):
    """An entry for each job, in the order of their experts."""

    job: jax.Array
    expert: jax.Array
    tile: jax.Array  # Past the last for an id out of range.
    row: jax.Array


def most_tiles(ids: jax.Array, experts: int, size: int) -> int:
    return symbolic.least(ids.size, ids.size // size + experts)


def slots(position: jax.Array, ids: jax.Array, experts: int, size: int, tiles: int) -> Slots:
    """Fills tiles of `size` rows with one expert's jobs each. `position` numbers the jobs."""
    keys = jnp.where((ids >= 0) & (ids < experts), ids, experts).ravel()
    order = jnp.argsort(keys)
    keys = keys[order]
    in_tile = (position - lax.cummax(jnp.where(keys != jnp.roll(keys, 1), position, 0))) % size
    tile = jnp.where(keys < experts, jnp.cumsum(in_tile == 0, dtype=jnp.int32) - 1, tiles)
    return Slots(order, keys, tile, in_tile)


def by_expert(
    multiply: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    ids: jax.Array,
    experts: int,
) -> jax.Array:
    """`[T, k, N]` for x `[T, 1 or k, K]` and ids `[T, k]`, with zeros for ids out of range.

    `multiply(rows, expert)` turns `[M, K]` into `[M, N]`. The loop has as many steps as the worst
    routing needs, so that the host never waits to learn the ids.
    """
    jobs = ids.size
    size = min(symbolic.known_or(ceil_div(jobs, experts), _GUESSED_TILE_TOKENS), MOST_TILE_TOKENS)
    tiles = most_tiles(ids, experts, size)
    position = jnp.arange(jobs, dtype=jnp.int32)
    order, keys, tile, in_tile = slots(position, ids, experts, size, tiles)

    rows = x.reshape(x.shape[0] * x.shape[1], x.shape[2])
    sources = (order // (ids.shape[1] // x.shape[1])).astype(jnp.int32)
    tile_rows = jnp.zeros((tiles, size), jnp.int32).at[tile, in_tile].set(sources, mode="drop")
    tile_experts = jnp.zeros(tiles, jnp.int32).at[tile].set(keys, mode="drop")
    y = lax.map(lambda each: multiply(rows[each[0]], each[1]), (tile_rows, tile_experts))

    back = jnp.zeros_like(position).at[order].set(position)
    result: jax.Array = y.at[tile[back], in_tile[back]].get(mode="fill", fill_value=0)
    return result.reshape(*ids.shape, y.shape[-1])
