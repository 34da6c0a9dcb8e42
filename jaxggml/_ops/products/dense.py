"""Products through XLA's GEMM, on bounded chunks of decoded rows."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxggml._core import checks, symbolic
from jaxggml._core.qtype import QType
from jaxggml._core.stack import Stack
from jaxggml._core.symbolic import ceil_div
from jaxggml._ops.dequantize.operation import Dequantize
from jaxggml._ops.get_rows.operation import GetRows
from jaxggml._ops.products.base import Product

# The most memory that a chunk of decoded weights takes, together with its sums.
SCRATCH_BYTES = 192 << 20
_GUESSED_TOKENS = 512  # For a symbolic batch.


def dense_dtype(exact: bool) -> Any:
    # bfloat16 has float32's range, so large activations stay finite.
    return jnp.float32 if exact else jnp.bfloat16


def dense_dot(
    subscripts: str, x: jax.Array, w: jax.Array, exact: bool, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    precision = lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT
    return jnp.einsum(
        subscripts, x.astype(w.dtype), w, precision=precision, preferred_element_type=dtype
    )


def rows_per_chunk(shape: tuple[int, ...], exact: bool, more_row_bytes: int = 0) -> int:
    """How many rows of each matrix `[..., N, K]` fit the scratch, in chunks of even size."""
    row_bytes = shape[-1] * jnp.dtype(dense_dtype(exact)).itemsize + more_row_bytes
    most = max(1, SCRATCH_BYTES // max(1, math.prod(shape[:-2]) * row_bytes))
    if shape[-2] <= most:
        return shape[-2]
    even = ceil_div(shape[-2], ceil_div(shape[-2], most))
    return min(most, ceil_div(even, 128) * 128)


def dense_product(x: jax.Array, up: Stack, gate: Stack | None, call: Product) -> jax.Array:
    """`x[G, M, K]` times the stack, with the GLU, precision and result type of `call`."""
    count, rows, k = up.shape
    dtype = jnp.dtype(dense_dtype(call.exact))
    # Tied to x, the decoding cannot be hoisted to where every layer's would be live at once.
    x, up, gate = lax.optimization_barrier((x, up, gate))

    def needs_decoding(w: Stack) -> bool:
        return w.qtype is not QType.F32 and w.data.dtype != dtype

    decoded = sum(needs_decoding(w) for w in (up, gate) if w is not None)
    # With nothing to follow it, the GEMM can write the result itself.
    direct = gate is None and up.bias is None and call.dtype in (dtype, jnp.float32)
    sum_dtype = call.dtype if direct else jnp.dtype(jnp.float32)
    chunk = rows_per_chunk((decoded * count, rows, k), call.exact)
    if chunk < rows or not direct:
        tokens = symbolic.known_or(x.shape[1], _GUESSED_TOKENS)
        sum_bytes = tokens * sum_dtype.itemsize * (2 if gate and decoded == 1 else 1)
        chunk = rows_per_chunk((decoded * count, rows, k), call.exact, sum_bytes)

    def sums(w: Stack, first: Any) -> jax.Array:
        blocks = dataclasses.replace(w, bias=None)
        if not needs_decoding(w):
            values = lax.dynamic_slice_in_dim(w.data, first, chunk, axis=1)
        elif chunk == rows:
            values = Dequantize(w=blocks, dtype=dtype).bind()
        else:
            ids = jnp.broadcast_to(first + jnp.arange(chunk, dtype=jnp.int32), (count, chunk))
            values = GetRows(w=blocks, ids=checks.offset_ids(ids, rows).ravel(), dtype=dtype).bind()
        y = dense_dot("gmk,gnk->gmn", x, values.reshape(count, chunk, k), call.exact, sum_dtype)
        if w.bias is not None:
            y += lax.dynamic_slice_in_dim(w.bias, first, chunk, axis=1)[:, None].astype(y.dtype)
        return y

    def piece(first: Any) -> jax.Array:
        y = sums(up, first) if gate is None else call.glu(sums(gate, first), sums(up, first))
        return y.astype(call.dtype)

    def store(i: jax.Array, out: jax.Array) -> jax.Array:
        first = jnp.minimum(i * chunk, rows - chunk).astype(jnp.int32)
        return lax.dynamic_update_slice_in_dim(out, piece(first), first, axis=2)

    if chunk == rows:
        return piece(0)
    empty = jnp.zeros_like(x, call.dtype, shape=(count, x.shape[1], rows))
    out: jax.Array = lax.fori_loop(0, ceil_div(rows, chunk), store, empty)
    return out
