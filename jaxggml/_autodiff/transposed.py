"""Products with the transposed weights: the backward passes of `mul_mat` and `mul_mat_id`.

Their sums cross the blocks, so they decode chunks for XLA's GEMM. They are primitives, so that no
transformation can keep those chunks, and their loops can end when the experts in use do.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._autodiff import chunks
from jaxggml._autodiff.expert_tiles import Tiles, rows_of
from jaxggml._ops import batches, product
from jaxggml._ops.dequantize import dequantize_p
from jaxggml._ops.mul_mat_id import batch_routed
from jaxggml._ops.operands import Stack
from jaxggml._ops.primitive import Kernels, Operation
from jaxggml._ops.product import Options

# Small experts share a step while they decode to this much, so that launches do not set the time.
_STEP_BYTES = 32 << 20


def _result(dy: jax.Array, *operands: Any, options: Options) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*dy.shape[:2], operands[-1].shape[2]), options.dtype)


def _times(dy: jax.Array, values: jax.Array, exact: bool, dtype: Any = jnp.float32) -> jax.Array:
    sums = dtype if dtype == values.dtype else jnp.float32  # The GEMM writes the result if it can.
    return product.dense_dot("gmn,gnk->gmk", dy, values, exact, sums).astype(dtype)


def _in_chunks(dy: jax.Array, w: Stack, matrices: jax.Array, size: int, exact: bool) -> jax.Array:
    """`dy[G, M, N]` times G of the stack's matrices, `size` rows at a time, in float32."""

    def add(sums: jax.Array, chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        values = chunks.decoded(w, matrices, chunk[0], chunks.gemm_dtype(w, exact))
        return sums + _times(chunk[1], values, exact), None

    zeros = jnp.zeros_like(dy, jnp.float32, shape=(*dy.shape[:2], w.shape[2]))
    return lax.scan(add, zeros, chunks.cut(dy, size))[0]


def _dense(dy: jax.Array, w: Stack, *, options: Options) -> jax.Array:
    dtype = chunks.gemm_dtype(w, options.exact)
    if w.shape[1] == 0:
        return jnp.zeros_like(dy, options.dtype, shape=_result(dy, w, options=options).shape)
    if w.data.dtype == dtype:
        return _times(dy, w.data, options.exact, options.dtype)
    size = chunks.rows_in_a_loop(w.shape, dtype)
    return _in_chunks(dy, w, chunks.every_matrix(w), size, options.exact).astype(options.dtype)


def _native_dense(kernels: Kernels, dy: jax.Array, w: Stack, *, options: Options) -> jax.Array:
    dtype = chunks.gemm_dtype(w, options.exact)
    fits = product.rows_per_chunk(w.shape, options.exact) == w.shape[1]
    if kernels.platform != "cuda" or w.data.dtype == dtype or not fits:
        return _dense(dy, w, options=_options_for(kernels, options))
    # Tied to dy, the decoding cannot be hoisted to where every layer's would be live at once.
    dy, w = lax.optimization_barrier((dy, w))
    return _times(dy, dequantize_p(w, dtype=dtype), options.exact, options.dtype)


def _routed(dy: jax.Array, ids: jax.Array, w: Stack, *, options: Options) -> jax.Array:
    (experts, rows, columns), dtype = w.shape, chunks.gemm_dtype(w, options.exact)
    dx = jnp.zeros_like(dy, jnp.float32, shape=(ids.size, columns))
    if experts * rows:
        tiles = Tiles.of(ids, experts, max(1, _STEP_BYTES // (rows * columns * dtype.itemsize)))
        size = product.rows_per_chunk((tiles.jobs.shape[1], rows, columns), dtype == jnp.float32)

        def step(i: jax.Array, dx: jax.Array) -> jax.Array:
            jobs = tiles.jobs[i]
            sums = _in_chunks(rows_of(dy, jobs, ids), w, tiles.experts[i], size, options.exact)
            return dx.at[jobs].set(sums, mode="drop")

        dx = lax.fori_loop(jnp.int32(0), tiles.live_steps(), step, dx)
    return dx.reshape(*ids.shape, columns).astype(options.dtype)


def _native_routed(kernels: Kernels, *operands: Any, options: Options) -> jax.Array:
    return _routed(*operands, options=_options_for(kernels, options))


def _options_for(kernels: Kernels, options: Options) -> Options:
    # XLA's CPU backend would only widen bfloat16 again, in a second copy.
    return dataclasses.replace(options, exact=options.exact or kernels.platform == "cpu")


def _batch_dense(size: int, batched: Any, dy: jax.Array, w: Stack, options: Options) -> jax.Array:
    return batches.mapped(functools.partial(dense_p, options=options), size, batched, dy, (w,))


def _batch_routed(size: int, batched: Any, *operands: Any, options: Options) -> jax.Array:
    return batch_routed(functools.partial(routed_p, options=options), size, batched, *operands)


# Takes dy `[G, M, N]` and a stack `[G, N, K]` without a bias, and gives `[G, M, K]`.
dense_p: Operation[jax.Array] = Operation(
    "transposed_mul_mat", result=_result, plain=_dense, native=_native_dense, batch=_batch_dense
)
# Takes dy `[T, k, N]`, ids `[T, k]` and such a stack, and gives `[T, k, K]`.
routed_p: Operation[jax.Array] = Operation(
    "transposed_mul_mat_id",
    result=_result,
    plain=_routed,
    native=_native_routed,
    batch=_batch_routed,
)
