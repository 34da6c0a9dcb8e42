"""The cotangents of what can move in a stack: its scale or its floats.

That operand is only a type here. The results are float32.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core import derivatives, scales
from jaxggml._core.stack import FLOAT32, Stack
from jaxggml._ops.products import chunks
from jaxggml._ops.products.dense import dense_dot
from jaxggml._ops.products.expert_tiles import Tiles, rows_of


def dense(dy: jax.Array, x: jax.Array, w: Stack, *, exact: bool) -> jax.Array:
    """For `dy[G, M, N]` and `x[G, M, K]`."""
    return _of_matrices(dy, x, w, chunks.every_matrix(w), exact)


def routed(dy: jax.Array, x: jax.Array, ids: jax.Array, w: Stack, *, exact: bool) -> jax.Array:
    """For `dy[T, k, N]` and `x[T, 1 or k, K]`."""
    experts, *shape = (w.data if derivatives.is_type(w.data) or w.scale is None else w.scale).shape

    def of_tile(jobs: jax.Array, expert: jax.Array) -> jax.Array:
        return _of_matrices(rows_of(dy, jobs, ids), rows_of(x, jobs, ids), w, expert, exact)[0]

    def zeros(*leading: int) -> jax.Array:
        return jnp.zeros_like(dy, FLOAT32, shape=(*leading, *shape))

    def add(total: jax.Array, tile: Tiles) -> tuple[jax.Array, None]:
        expert = tile.experts[0]
        return total.at[expert].add(lax.cond(expert < 0, lambda *_: zeros(), of_tile, *tile)), None

    step = jax.checkpoint(add, prevent_cse=False)
    return lax.scan(step, zeros(experts), Tiles.of(ids, experts, most_together=1))[0]


def _of_matrices(
    dy: jax.Array, x: jax.Array, w: Stack, matrices: jax.Array, exact: bool
) -> jax.Array:
    (count, _, rows), columns, x = dy.shape, x.shape[2], x.astype(chunks.gemm_dtype(w, exact))
    if w.scale is None or derivatives.is_type(w.data):
        slopes = dense_dot("gmn,gmk->gnk", dy, x, exact)
        if w.scale is None:
            return slopes
        return slopes * scales.of_values(w.scale[matrices], slopes.shape)
    blocks, (n, c) = dataclasses.replace(w, scale=None), w.scale.shape[1:]

    def row_sums(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        numbers, part = chunk
        slopes = dense_dot("gmn,gmk->gnk", part, x, exact)
        slopes *= chunks.decoded(blocks, matrices, numbers, FLOAT32)
        slopes = jnp.pad(slopes, [(0, 0), (0, 0), (0, -columns % scales.TILE)])
        return slopes.reshape(*slopes.shape[:2], c, -1).sum(3)

    # The scratch holds a chunk's values, their slopes and perhaps the product of the two.
    size = chunks.rows_in_a_loop((3 * count, rows, columns), FLOAT32)
    # The checkpoint keeps a second derivative from saving every chunk.
    sums = lax.map(jax.checkpoint(row_sums, prevent_cse=False), chunks.cut(dy, size))
    by_row: jax.Array = lax.collapse(sums.swapaxes(0, 1), 1, 3)[:, :rows]
    if n == rows:
        return by_row
    return (
        jnp.pad(by_row, [(0, 0), (0, -rows % scales.TILE), (0, 0)]).reshape(count, n, -1, c).sum(2)
    )
