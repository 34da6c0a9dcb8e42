"""The `@` operator between a `QuantizedArray` and an array, with NumPy's broadcasting."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxggml._array import QuantizedArray
from jaxggml._ops import product
from jaxggml._ops.get_rows import get_rows
from jaxggml._ops.mul_mat import mul_mat
from jaxggml._ops.operands import as_floats, check_whole_blocks
from jaxggml._ops.symbolic import ceil_div
from jaxggml._sharding import rules, sharded


def array_times_weights(left: ArrayLike, w: QuantizedArray) -> jax.Array:
    x = as_floats("matmul", "the other operand", left)
    check_whole_blocks("matmul", "w", w)
    _check_shapes(x.shape, w.shape)
    y = _matrices(jnp.atleast_2d(x), w if w.ndim > 1 else w[None].mT)
    return y.squeeze([-2] * (x.ndim == 1) + [-1] * (w.ndim == 1))


def weights_times_array(w: QuantizedArray, right: ArrayLike) -> jax.Array:
    x = as_floats("matmul", "the other operand", right)
    check_whole_blocks("matmul", "w", w)
    _check_shapes(w.shape, x.shape)
    y = array_times_weights(x.mT if x.ndim > 1 else x, w.mT if w.ndim > 1 else w)
    return y.mT if min(x.ndim, w.ndim) > 1 else y


def _check_shapes(left: tuple[int, ...], right: tuple[int, ...]) -> None:
    batches = zip(reversed(left[:-2]), reversed(right[:-2]), strict=False)
    broadcasts = all(a == b or 1 in (a, b) for a, b in batches)
    if not (left and right and left[-1] == right[-2:][0] and broadcasts):
        raise ValueError(f"matmul: cannot multiply shapes {left} and {right}")


def _matrices(x: jax.Array, w: QuantizedArray) -> jax.Array:
    if not w.transposed:
        y: jax.Array = across_blocks(x, w, product.is_exact("matmul", None))
        return y
    if w.ndim == 2:
        return mul_mat(w.mT, x)
    batch = jnp.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    y = _batched(jnp.broadcast_to(x, batch + x.shape[-2:]), w.mT)
    return y


@functools.partial(jax.jit, inline=True)
def _batched(x: jax.Array, w: QuantizedArray) -> jax.Array:
    # Under jit, giving the weights more axes copies nothing.
    return mul_mat(w[(None,) * (x.ndim - w.ndim)], x)


@functools.partial(jax.jit, static_argnums=2, inline=True)
@sharded(rules.matmul)
def across_blocks(x: jax.Array, w: QuantizedArray, exact: bool) -> jax.Array:
    """`x[..., M, N] @ w[..., N, K]`. The sum crosses the blocks, so rows are decoded in chunks."""
    return in_chunks(x, w, exact)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))  # JAX's own rule would keep every chunk.
def in_chunks(x: jax.Array, w: QuantizedArray, exact: bool) -> jax.Array:
    rows, chunk = w.shape[-2], max(1, product.rows_per_chunk(w.shape, exact))
    chunks = max(1, ceil_div(rows, chunk))
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, chunks * chunk - rows)])
    padded, w = jax.lax.optimization_barrier((padded, w))

    def partial_sum(i: jax.Array | int) -> jax.Array:
        ids = i * chunk + jnp.arange(chunk)
        values = get_rows(w, ids, axis=-2, dtype=product.dense_dtype(exact))
        piece = jax.lax.dynamic_slice_in_dim(padded, i * chunk, chunk, axis=-1)
        return product.dense_dot("...mn,...nk->...mk", piece, values, exact)

    total: jax.Array = jax.lax.fori_loop(1, chunks, lambda i, y: y + partial_sum(i), partial_sum(0))
    return total.astype(x.dtype)
