"""`soft_max`: the softmax of scaled, biased and masked logits."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks
from jaxggml._ops import logits
from jaxggml._ops.soft_max.operation import SoftMax

_OP = "soft_max"


def soft_max(
    x: ArrayLike,
    scale: float = 1.0,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    max_bias: float = 0.0,
    sinks: ArrayLike | None = None,
    *,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """The softmax of `scale * x + bias` along the last axis, computed in float32.

    What a hidden position holds has no effect. A row in which all are hidden gives zeros.

    Args:
        x: `[..., H, T, S]`. With fewer than three axes, it is one head.
        scale: Multiplies `x`.
        mask: Booleans that broadcast to `x`. False hides.
        bias: Floats that broadcast to `x`. Minus infinity hides.
        max_bias: Turns on ALiBi: each head's slope multiplies `bias`.
        sinks: `[H]`, a further logit for each head, which enters only the denominator.
        preferred_element_type: The result's type; by default that of `x`.
    """
    x = checks.as_floats(_OP, "x", x)
    if x.ndim == 0:
        raise ValueError(f"{_OP}: x needs an axis to sum over, got a scalar")
    max_bias = checks.as_constant(_OP, "max_bias", max_bias, lowest=0)
    if max_bias and bias is None:
        raise ValueError(f"{_OP}: max_bias needs a bias, which ALiBi's slopes multiply")
    heads = x.shape[-3] if x.ndim >= 3 else 1
    by_head = (
        logits.slopes(max_bias, heads) if max_bias else None,
        logits.as_sinks(_OP, sinks, heads),
    )
    shape = (*[1] * x.ndim, heads, 1, 1)[-x.ndim :]
    slopes, extra = jax.tree.map(lambda each: jnp.reshape(each, shape), by_head)
    return SoftMax(
        x=x,
        mask=logits.as_mask(_OP, mask, x.shape),
        bias=logits.as_bias(_OP, bias, x.shape),
        slopes=slopes,
        sinks=extra,
        scale=checks.as_constant(_OP, "scale", scale),
        dtype=checks.result_dtype(_OP, x, preferred_element_type),
    )()
