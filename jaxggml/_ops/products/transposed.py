"""Products with the transposed weights, in JAX: `x @ w`, and the backward passes of the others.

Their sums cross the blocks, so they decode chunks for XLA's GEMM.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core.stack import DType, Stack
from jaxggml._ops.dequantize.operation import Dequantize
from jaxggml._ops.products import chunks, dense
from jaxggml._ops.products.expert_tiles import Tiles, rows_of

# Small experts share a step while they decode to this much, so that launches do not set the time.
_STEP_BYTES = 32 << 20


def _times(dy: jax.Array, values: jax.Array, exact: bool, dtype: Any = jnp.float32) -> jax.Array:
    sums = dtype if dtype == values.dtype else jnp.float32  # The GEMM writes the result if it can.
    return dense.dense_dot("gmn,gnk->gmk", dy, values, exact, sums).astype(dtype)


def _in_chunks(dy: jax.Array, w: Stack, matrices: jax.Array, size: int, exact: bool) -> jax.Array:
    """`dy[G, M, N]` times G of the stack's matrices, `size` rows at a time, in float32."""
    dtype = chunks.gemm_dtype(w, exact)

    def add(sums: jax.Array, chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        values = chunks.decoded(w, matrices, chunk[0], dtype)
        return sums + _times(chunk[1], values, exact), None

    zeros = jnp.zeros_like(dy, jnp.float32, shape=(*dy.shape[:2], w.shape[2]))
    return lax.scan(add, zeros, chunks.cut(dy.astype(dtype), size))[0]


def by_matrix(
    dy: jax.Array, w: Stack, exact: bool, result: DType, platform: str | None
) -> jax.Array:
    """`dy[G, M, N]` times `w[G, N, K]`."""
    exact = _needs_float32(exact, platform)
    dtype = chunks.gemm_dtype(w, exact)
    if w.shape[1] == 0:
        return jnp.zeros_like(dy, result, shape=(*dy.shape[:2], w.shape[2]))
    if w.data.dtype == dtype:
        return _times(dy, w.data, exact, result)
    if platform == "cuda" and dense.rows_per_chunk(w.shape, exact) == w.shape[1]:
        # Tied to dy, the decoding cannot be hoisted to where every layer's would be live at once.
        dy, w = lax.optimization_barrier((dy, w))
        return _times(dy, Dequantize(w=w, dtype=dtype).bind(), exact, result)
    size = chunks.rows_in_a_loop(w.shape, dtype)
    return _in_chunks(dy, w, chunks.every_matrix(w), size, exact).astype(result)


def by_expert(
    dy: jax.Array, ids: jax.Array, w: Stack, exact: bool, result: DType, platform: str | None
) -> jax.Array:
    """`dy[T, k, N]` times the experts `ids[T, k]` of `w[E, N, K]`. It ends with those in use."""
    exact = _needs_float32(exact, platform)
    (experts, rows, columns), dtype = w.shape, chunks.gemm_dtype(w, exact)
    dx = jnp.zeros_like(dy, jnp.float32, shape=(ids.size, columns))
    if experts * rows:
        tiles = Tiles.of(ids, experts, max(1, _STEP_BYTES // (rows * columns * dtype.itemsize)))
        size = dense.rows_per_chunk((tiles.jobs.shape[1], rows, columns), dtype == jnp.float32)

        def step(i: jax.Array, dx: jax.Array) -> jax.Array:
            jobs = tiles.jobs[i]
            sums = _in_chunks(rows_of(dy, jobs, ids), w, tiles.experts[i], size, exact)
            return dx.at[jobs].set(sums, mode="drop")

        dx = lax.fori_loop(jnp.int32(0), tiles.live_steps(), step, dx)
    return dx.reshape(*ids.shape, columns).astype(result)


def _needs_float32(exact: bool, platform: str | None) -> bool:
    # XLA's CPU backend would only widen bfloat16 again, in a second copy.
    return exact or platform == "cpu"
