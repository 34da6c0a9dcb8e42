"""The operands that `soft_max` and `flash_attn` share, and ALiBi's slopes."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxggml._core import checks


def as_mask(op: str, mask: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    if mask is None:
        return None
    array = jnp.asarray(mask)
    if array.dtype != jnp.bool_:
        raise TypeError(f"{op}: mask must be boolean, got {array.dtype}; an additive one is a bias")
    return _with_rank(op, "mask", array, shape)


def as_bias(op: str, bias: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    if bias is None:
        return None
    return _with_rank(op, "bias", checks.as_floats(op, "bias", bias), shape)


def as_sinks(op: str, sinks: ArrayLike | None, heads: int) -> jax.Array | None:
    if sinks is None:
        return None
    array = checks.as_floats(op, "sinks", sinks)
    if array.shape != (heads,):
        raise ValueError(f"{op}: sinks must have shape {(heads,)}, one per head, got {array.shape}")
    return array


def _with_rank(op: str, name: str, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`array` with as many axes as the logits, which it must broadcast to."""
    padded = (1,) * (len(shape) - array.ndim) + array.shape
    if len(padded) > len(shape) or any(a not in (1, b) for a, b in zip(padded, shape, strict=True)):
        raise ValueError(
            f"{op}: {name} of shape {array.shape} does not broadcast to the logits' {shape}"
        )
    return array.reshape(padded)


def slopes(max_bias: float, heads: int) -> np.ndarray[Any, Any]:
    """ALiBi's slope for each head, as in ggml. All are 1 if `max_bias` is 0."""
    series, head = 1 << max(heads.bit_length() - 1, 0), np.arange(heads)
    steps = np.where(head < series, head + 1, head - series + 0.5)
    return np.asarray(np.exp2(-max_bias * steps / series), np.float32)
