"""The Walsh-Hadamard transform of heads, in plain JAX. ffi/core/hadamard.h is its native twin."""

import math

import jax
import jax.numpy as jnp

from jaxggml._core.array import QuantizedArray

VALUE_WIDTH = 32


def is_in_blocks(cache: QuantizedArray | jax.Array | None) -> bool:
    """Floats, FP8 included, have no shared scale for an outlier to spoil, so they never turn."""
    return isinstance(cache, QuantizedArray) and cache.qtype.block_size > 1


def key_width(columns: int) -> int:
    """The largest power of two that divides a head."""
    return columns & -columns


def transform(x: jax.Array, width: int) -> jax.Array:
    """Multiplies each `width` columns by Sylvester's orthonormal matrix."""
    if width <= 1:
        return x
    y = x.astype(jnp.float32)
    for distance in (1 << stage for stage in range(width.bit_length() - 1)):
        pairs = y.reshape(*x.shape[:-1], x.shape[-1] // (2 * distance), 2, distance)
        a, b = jnp.unstack(pairs, axis=-2)
        y = jnp.stack([a + b, a - b], axis=-2)
    return y.reshape(x.shape) / math.sqrt(width)
