"""`low_rank`: what a LoRA adapter adds to a product. Only the models' layers call it."""

from __future__ import annotations

from typing import Any

import jax
from jax.typing import DTypeLike

from jaxggml._core import checks
from jaxggml._core.checks import PrecisionLike
from jaxggml._ops.low_rank.operation import LowRank
from jaxggml._ops.mul_mat import mul_mat
from jaxggml._ops.mul_mat_id import mul_mat_id

_OP = "low_rank"


def low_rank(
    down: jax.Array,
    up: jax.Array,
    x: jax.Array,
    ids: jax.Array | None = None,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """`mul_mat` by `down` and then by `up`, or with `ids`, `mul_mat_id`. The shapes must fit."""
    dtype = checks.result_dtype(_OP, x, preferred_element_type)
    is_batched = ids is None and (down.ndim, up.ndim) != (2, 2)
    # Devices that split the columns should add up the hidden values, which are fewer than results.
    if is_batched or jax.typeof(x).sharding.spec[-1] is not None:
        keywords: Any = {"precision": precision, "preferred_element_type": dtype}
        for w in (down, up):
            x = mul_mat(w, x, **keywords) if ids is None else mul_mat_id(w, x, ids, **keywords)
        return x
    has_used_axis = ids is not None and x.ndim > ids.ndim
    y: jax.Array = LowRank(
        down=down[None] if ids is None else down,
        up=up[None] if ids is None else up,
        ids=None if ids is None else checks.as_ids(_OP, ids),
        x=x if has_used_axis else x.reshape(*x.shape[:-1], 1, x.shape[-1]),
        exact=checks.is_exact(_OP, precision),
        dtype=dtype,
    )()
    return y.reshape(*x.shape[:-1], y.shape[-1]) if ids is None else y
