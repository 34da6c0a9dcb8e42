"""`get_rows`: decodes the chosen rows only."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks
from jaxggml._core.checks import Weights
from jaxggml._core.stack import Stack
from jaxggml._ops.get_rows.operation import GetAlongAxis


def get_rows(
    w: Weights, ids: ArrayLike, *, axis: int | None = None, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """Decodes the entries `ids` of one axis of `w`, shaped as by `jnp.take`.

    Args:
        w: A table `[..., N, K]`.
        ids: Integers of any shape. One that is out of range, or negative, gives zeros.
        axis: Any axis but the last. Required if `w` has more than two.
        dtype: The result's type.
    """
    table = checks.as_weights("get_rows", "w", w)
    position = checks.row_axis("get_rows", table.shape, axis)
    dtype = checks.as_float_dtype("get_rows", dtype)
    chosen = checks.as_ids("get_rows", ids)
    return GetAlongAxis(w=Stack.of(table), ids=chosen, axis=position, dtype=dtype)()
