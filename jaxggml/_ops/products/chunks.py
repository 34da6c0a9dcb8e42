"""Decodes weights for a backward pass, a bounded chunk of rows at a time."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxggml._core.qtype import QType
from jaxggml._core.stack import DType, Stack
from jaxggml._core.symbolic import ceil_div
from jaxggml._ops.get_rows.operation import GetRows
from jaxggml._ops.products import dense


def gemm_dtype(w: Stack, exact: bool) -> DType:
    dtype: DType = jnp.dtype(dense.dense_dtype(exact or w.qtype is QType.F32))
    return dtype


def every_matrix(w: Stack) -> jax.Array:
    return jnp.arange(w.shape[0], dtype=jnp.int32)


def rows_in_a_loop(shape: tuple[int, ...], dtype: DType) -> int:
    """The rows of a chunk, if there are to be two chunks or more.

    XLA's CPU backend schedules without regard to barriers, and would decode every layer first.
    What is inside a loop stays there.
    """
    return min(dense.rows_per_chunk(shape, dtype == jnp.float32), ceil_div(shape[1], 2))


def cut(dy: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """For a scan: each chunk's row numbers, and those columns of `dy[G, M, N]`, padded."""
    count = ceil_div(dy.shape[2], size)
    padded = jnp.pad(dy, [(0, 0), (0, 0), (0, count * size - dy.shape[2])])
    numbers = jnp.arange(count * size, dtype=jnp.int32).reshape(count, size)
    return numbers, jnp.moveaxis(padded.reshape(*dy.shape[:2], count, size), 2, 0)


def decoded(w: Stack, matrices: jax.Array, numbers: jax.Array, dtype: DType) -> jax.Array:
    """Some rows of some matrices, `[G, rows, K]`. Matrix -1 and rows past the end are zeros."""
    _, rows, columns = w.shape
    ids = jnp.where(numbers[None] < rows, matrices[:, None] * rows + numbers[None], -1)
    if w.qtype is QType.BF16:  # Or XLA's CPU backend widens all of it, before the loop.
        w, ids = jax.lax.optimization_barrier((w, ids))
    return GetRows(w=w, ids=ids.ravel(), dtype=dtype).bind().reshape(*ids.shape, columns)
