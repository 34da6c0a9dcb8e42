"""`rms_norm`: rows over the root of their mean square."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxggml._ops import logits, operands
from jaxggml._ops.operands import DType
from jaxggml._ops.primitive import Kernels, Operation, map_batch, merge_batch
from jaxggml._sharding import rules, sharded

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
    x = operands.as_floats(_OP, "x", x)
    if x.ndim == 0:
        raise ValueError(f"{_OP}: x must be [..., K], got a scalar")
    checked = None if gain is None else as_gain(_OP, "gain", gain, x.shape[-1])
    dtype = operands.result_dtype(_OP, x, preferred_element_type)
    y: jax.Array = _rms_norm(x, checked, logits.constant(_OP, "eps", eps, lowest=0), dtype)
    return y


def as_gain(op: str, name: str, gain: ArrayLike, columns: int) -> jax.Array:
    array = operands.as_floats(op, name, gain)
    if array.shape != (columns,):
        raise ValueError(f"{op}: {name} must have shape {(columns,)}, got {array.shape}")
    return array


def normalize(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    """In plain JAX, with a float32 result."""
    x, gain = x.astype(jnp.float32), jnp.broadcast_to(gain.astype(jnp.float32), x.shape)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
@sharded(rules.rms_norm)
def _rms_norm(x: jax.Array, gain: jax.Array | None, epsilon: float, dtype: DType) -> jax.Array:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    gain = jnp.ones(x.shape[-1], jnp.float32) if gain is None else gain
    y = rms_norm_p(
        *operands.for_kernels((rows, gain)), epsilon=epsilon, dtype=operands.kernel_dtype(dtype)
    )
    return y.reshape(x.shape).astype(dtype)


def _result(x: jax.Array, gain: jax.Array, epsilon: float, dtype: DType) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, dtype)


def plain(x: jax.Array, gain: jax.Array, epsilon: float, dtype: DType) -> jax.Array:
    return normalize(x, gain, epsilon).astype(dtype)


def _native(kernels: Kernels, x: jax.Array, gain: jax.Array, epsilon: float, dtype: DType) -> Any:
    return kernels.call(_OP, _result(x, gain, epsilon, dtype), x, gain, epsilon=epsilon)


def _batch(size: int, batched: Any, x: jax.Array, gain: jax.Array, **static: Any) -> jax.Array:
    one = functools.partial(rms_norm_p, **static)
    if batched[1]:
        return map_batch(one, batched, (x, gain))
    return one(merge_batch(x), gain).reshape(x.shape)


# Takes x `[rows, K]` and the gain `[K]`.
rms_norm_p: Operation[jax.Array] = Operation(
    _OP, result=_result, plain=plain, native=_native, batch=_batch
)
