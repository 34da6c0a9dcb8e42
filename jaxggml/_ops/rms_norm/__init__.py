"""`rms_norm`: rows over the root of their mean square."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks
from jaxggml._core.stack import FLOAT32
from jaxggml._ops.rms_norm.operation import RmsNorm

_OP = "rms_norm"


def rms_norm(
    x: ArrayLike,
    gain: ArrayLike | None = None,
    eps: float = 1e-6,
    *,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """`x / sqrt(mean(x * x) + eps) * gain` along the last axis, computed in float32.

    Args:
        x: `[..., K]`.
        gain: `[K]`; by default ones.
        eps: A constant from 0 up.
        preferred_element_type: The result's type; by default that of `x`.
    """
    x = checks.as_floats(_OP, "x", x)
    if x.ndim == 0:
        raise ValueError(f"{_OP}: x must be [..., K], got a scalar")
    gains = jnp.ones(x.shape[-1], FLOAT32) if gain is None else gain
    return RmsNorm(
        x=x,
        gain=as_gain(_OP, "gain", gains, x.shape[-1]),
        epsilon=checks.as_constant(_OP, "eps", eps, lowest=0),
        dtype=checks.result_dtype(_OP, x, preferred_element_type),
    )()


def as_gain(op: str, name: str, gain: ArrayLike, columns: int) -> jax.Array:
    array = checks.as_floats(op, name, gain)
    if array.shape != (columns,):
        raise ValueError(f"{op}: {name} must have shape {(columns,)}, got {array.shape}")
    return array
