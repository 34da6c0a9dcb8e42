"""`ragged_dot`: rows that are already sorted by expert."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks
from jaxggml._core.array import QuantizedArray
from jaxggml._core.checks import PrecisionLike, Weights
from jaxggml._core.sharding.partition import whole
from jaxggml._core.stack import DType, Stack
from jaxggml._ops.mul_mat_id import mul_mat_id
from jaxggml._ops.mul_mat_id.operation import TransposedMulMatId

_OP = "ragged_dot"


def ragged_dot(
    lhs: ArrayLike,
    rhs: Weights,
    group_sizes: ArrayLike,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot` for quantized experts: each group of rows times its own matrix.

    Args:
        lhs: Activations `[M, K]`, sorted by group.
        rhs: `[G, K, N]`. For experts `w[G, N, K]`, as a GGUF file has them, pass `w.mT`.
        group_sizes: Integers `[G]`. Rows past their sum give zeros.
        precision: As in `mul_mat`.
        preferred_element_type: The result's type; by default that of `lhs`.

    Returns:
        `[M, N]`.
    """
    x = checks.as_floats(_OP, "lhs", lhs)
    w = rhs if isinstance(rhs, QuantizedArray) else checks.as_floats(_OP, "rhs", rhs)
    sizes = checks.as_ids(_OP, group_sizes, "group_sizes")
    if x.ndim != 2 or w.ndim != 3 or x.shape[1] != w.shape[1] or sizes.shape != w.shape[:1]:
        raise ValueError(
            f"{_OP}: lhs, rhs and group_sizes must be [M, K], [G, K, N] and [G], got {x.shape}, "
            f"{w.shape} and {sizes.shape}; experts of shape [G, N, K] go in as w.mT"
        )
    dtype = checks.result_dtype(_OP, x, preferred_element_type)
    y: jax.Array = _ragged_dot(x, w, sizes, checks.is_exact(_OP, precision), dtype)
    return y


@functools.partial(jax.jit, static_argnums=(3, 4), inline=True)
def _ragged_dot(
    x: jax.Array, w: QuantizedArray | jax.Array, sizes: jax.Array, exact: bool, dtype: DType
) -> jax.Array:
    ids = _groups_of_rows(whole(sizes), x.shape[0])[:, None]
    if not isinstance(w, QuantizedArray) or w.transposed:
        precision = "highest" if exact else "default"
        return mul_mat_id(w.mT, x, ids, precision=precision, preferred_element_type=dtype)[:, 0]
    product = TransposedMulMatId(w=Stack.of(w), ids=ids, x=x[:, None], exact=exact, dtype=dtype)
    return product()[:, 0]


def _groups_of_rows(sizes: jax.Array, rows: int) -> jax.Array:
    """The first group that ends after each row. The ends can only wrap once they cover all rows."""
    ends = jnp.cumsum(sizes.clip(0, rows), dtype=jnp.uint32)
    inside = jnp.arange(rows, dtype=jnp.uint32)[:, None] < ends[None]
    groups = jnp.arange(len(sizes), dtype=jnp.int32)
    return jnp.where(inside, groups, len(sizes)).min(axis=1, initial=len(sizes))
