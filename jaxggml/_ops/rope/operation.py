"""The declaration of `rope`, its form in plain JAX and its derivative."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxggml._core import derivatives
from jaxggml._core.fields import FLOAT32S, FLOATS, Result, operand
from jaxggml._core.operation import Operation
from jaxggml._core.stack import DType


class Rope(Operation[jax.Array]):
    name = "rope"

    x: jax.Array = operand(FLOATS, "B T heads D", activation=True)
    cos: jax.Array = operand(FLOAT32S, "B? T pairs")
    sin: jax.Array = operand(FLOAT32S, "B? T pairs")
    interleaved: bool
    start: int
    dtype: DType

    y = Result(FLOATS, "B T heads D")

    independent = "B T heads"
    batch = ("B", "heads")
    kernels = ("cpu", "cuda")

    def local(self) -> jax.Array:
        cos, sin = jnp.broadcast_arrays(self.cos, self.sin)
        return self.replace(cos=cos, sin=sin).bind()

    def plain(self) -> jax.Array:
        return rotate(self.x, self.cos, self.sin, self.interleaved, self.start).astype(self.dtype)

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        if tangents.cos is not None or tangents.sin is not None or self.cos.shape[2] == 0:
            return super().jvp(tangents)
        return self.bind(), self.replace(x=tangents.x).bind()

    def transpose(self, cotangent: jax.Array) -> jax.Array:
        if not derivatives.is_type(self.x):
            return super().transpose(cotangent)
        return self.replace(x=cotangent, sin=-self.sin, dtype=self.x.dtype).bind()


def rotate(
    x: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool, start: int
) -> jax.Array:
    """In plain JAX, with a float32 result."""
    cos, sin, pairs = cos[:, :, None], sin[:, :, None], cos.shape[2]
    if pairs == 0:  # Then a gradient keeps no empty arrays, which `on_each_device` could not hide.
        return x.astype(jnp.float32)
    before, turning, after = jnp.split(x.astype(jnp.float32), [start, start + 2 * pairs], axis=-1)
    if interleaved:
        a, b, axis = turning[..., 0::2], turning[..., 1::2], -1
    else:
        a, b, axis = turning[..., :pairs], turning[..., pairs:], -2
    turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis).reshape(turning.shape)
    return jnp.concatenate([before, turned, after], -1)
