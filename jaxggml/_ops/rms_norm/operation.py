"""The declarations of `rms_norm` and of its derivative, and their forms in plain JAX."""

from __future__ import annotations

from typing import Any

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

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        if tangents.gain is not None:
            return super().jvp(tangents)
        given: Any = {name: getattr(self, name) for name in ("x", "gain", "epsilon", "dtype")}
        return self.bind(), RmsNormSlope(**given, d=tangents.x, transposed=False).bind()


class RmsNormSlope(Operation[jax.Array]):
    """The tangent of `rms_norm` for the tangent `d` of `x`, or the transpose of that."""

    name = "rms_norm_slope"

    x: jax.Array = operand(FLOATS, "*rows K", activation=True)
    gain: jax.Array = operand(FLOATS, "K", activation=True)
    d: jax.Array = operand(FLOATS, "*rows K", activation=True)
    epsilon: float
    transposed: bool
    dtype: DType

    y = Result(FLOATS, "*rows K")

    batch = ("rows",)
    kernels = ("cuda",)

    def plain(self) -> jax.Array:
        x, d, gain = (each.astype(jnp.float32) for each in (self.x, self.d, self.gain[None]))
        d = d * gain if self.transposed else d
        factor = jax.lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + self.epsilon)
        slope = factor * (d - jnp.mean(x * d, axis=1, keepdims=True) * factor * factor * x)
        return (slope if self.transposed else slope * gain).astype(self.dtype)

    def transpose(self, cotangent: jax.Array) -> jax.Array:
        return self.replace(d=cotangent, transposed=not self.transposed, dtype=self.d.dtype).bind()


def normalize(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    """In plain JAX, with a float32 result."""
    x, gain = x.astype(jnp.float32), jnp.broadcast_to(gain.astype(jnp.float32), x.shape)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain
