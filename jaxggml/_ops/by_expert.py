"""Routing in plain JAX: sorts the chosen experts, and takes their tokens a tile at a time."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._ops.product import ceil_div

_MOST_TILE_TOKENS = 1024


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
    size = min(ceil_div(jobs, experts), _MOST_TILE_TOKENS)
    tiles = min(jobs, jobs // size + experts)

    position = jnp.arange(jobs, dtype=jnp.int32)
    keys = jnp.where((ids >= 0) & (ids < experts), ids, experts).ravel()
    order = jnp.argsort(keys)
    keys = keys[order]
    in_tile = (position - lax.cummax(jnp.where(keys != jnp.roll(keys, 1), position, 0))) % size
    tile = jnp.where(keys < experts, jnp.cumsum(in_tile == 0, dtype=jnp.int32) - 1, tiles)

    rows = x.reshape(x.shape[0] * x.shape[1], x.shape[2])
    sources = (order // (jobs // len(rows))).astype(jnp.int32)
    tile_rows = jnp.zeros((tiles, size), jnp.int32).at[tile, in_tile].set(sources, mode="drop")
    tile_experts = jnp.zeros(tiles, jnp.int32).at[tile].set(keys, mode="drop")
    y = lax.map(lambda each: multiply(rows[each[0]], each[1]), (tile_rows, tile_experts))

    back = jnp.zeros_like(position).at[order].set(position)
    result: jax.Array = y.at[tile[back], in_tile[back]].get(mode="fill", fill_value=0)
    return result.reshape(*ids.shape, y.shape[-1])
