"""The declaration of `rms_norm`, and its form in plain JAX."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxggml._core.fields import FLOATS, Result, operand
from jaxggml._core.operation import Operation
from jaxggml._core.stack import DType


class RmsNorm(Operation[jax.Array]):
    name = "rms_norm"

    x: jax.Array = operand(FLOATS, "*rows K", activation=True)
    gain: jax.Array = operand(FLOATS, "K")
    epsilon: float
    dtype: DType
    # Only `fuse` sets these, for a kernel to give `residual + factor * y * silu(gate)`.
    gate: jax.Array | None = operand(FLOATS, "*rows K", default=None, activation=True)
    residual: jax.Array | None = operand(FLOATS, "*rows K", default=None, activation=True)
    factor: float = 1.0

    y = Result(FLOATS, "*rows K")

    independent = "rows"
    batch = ("rows",)
    kernels = ("cpu", "cuda")

    def plain(self) -> jax.Array:
        return normalize(self.x, self.gain, self.epsilon).astype(self.dtype)


def normalize(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    """In plain JAX, with a float32 result."""
    x, gain = x.astype(jnp.float32), jnp.broadcast_to(gain.astype(jnp.float32), x.shape)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain
