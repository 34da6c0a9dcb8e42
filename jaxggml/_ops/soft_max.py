"""`soft_max`: the softmax of scaled, biased and masked logits."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxggml import _native
from jaxggml._ops import logits, operands, symbolic
from jaxggml._ops.operands import DType
from jaxggml._ops.primitive import Kernels, Operation, presence, with_batch, workspace
from jaxggml._sharding import rules, sharded

_OP = "soft_max"
_MOST_NATIVE_AXES = 8  # Before the last, once merged: kMostAxes in ffi/core/soft_max.h.
# On CUDA every segment of a row reads the sums of all, so the cost grows with its square.
_LONGEST_NATIVE_ROW = 2**22


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Terms:
    """The optional operands. Each has the rank of `x`, and broadcasts to it."""

    mask: jax.Array | None
    bias: jax.Array | None
    slopes: jax.Array | None
    sinks: jax.Array | None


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
    x = operands.as_floats(_OP, "x", x)
    if x.ndim == 0:
        raise ValueError(f"{_OP}: x needs an axis to sum over, got a scalar")
    max_bias = logits.constant(_OP, "max_bias", max_bias, lowest=0)
    if max_bias and bias is None:
        raise ValueError(f"{_OP}: max_bias needs a bias, which ALiBi's slopes multiply")
    result: jax.Array = _soft_max(
        x,
        logits.as_mask(_OP, mask, x.shape),
        logits.as_bias(_OP, bias, x.shape),
        logits.as_sinks(_OP, sinks, _heads(x)),
        scale=logits.constant(_OP, "scale", scale),
        max_bias=max_bias,
        dtype=operands.result_dtype(_OP, x, preferred_element_type),
    )
    return result


def _heads(x: jax.Array) -> int:
    return x.shape[-3] if x.ndim >= 3 else 1


@functools.partial(jax.jit, static_argnames=("scale", "max_bias", "dtype"), inline=True)
@sharded(rules.soft_max)
def _soft_max(
    x: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    sinks: jax.Array | None,
    *,
    scale: float,
    max_bias: float,
    dtype: DType,
) -> jax.Array:
    slopes = logits.slopes(max_bias, _heads(x)) if max_bias else None
    by_head = (*[1] * x.ndim, _heads(x), 1, 1)[-x.ndim :]
    terms = Terms(mask, bias, *jax.tree.map(lambda h: jnp.reshape(h, by_head), (slopes, sinks)))
    y = soft_max_p(operands.for_kernels(x), terms, scale=scale, dtype=operands.kernel_dtype(dtype))
    return y.astype(dtype)


def _result(x: jax.Array, terms: Terms, *, scale: float, dtype: DType) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, dtype)


def plain(x: jax.Array, terms: Terms, *, scale: float, dtype: DType) -> jax.Array:
    z = scale * x.astype(jnp.float32)
    if terms.bias is not None:
        bias = terms.bias.astype(jnp.float32)
        z += bias if terms.slopes is None else terms.slopes * bias
        z = jnp.where(bias == -jnp.inf, -jnp.inf, z)
    if terms.mask is not None:
        z = jnp.where(terms.mask, z, -jnp.inf)
    # No finite logit is lower, and a hidden one minus this is not NaN.
    peak = z.max(-1, keepdims=True, initial=np.finfo(np.float32).min)
    if terms.sinks is not None:
        peak = jnp.maximum(peak, terms.sinks.astype(jnp.float32))
    weights = lax.exp(z - peak)
    total = weights.sum(-1, keepdims=True)
    if terms.sinks is not None:
        total += lax.exp(terms.sinks.astype(jnp.float32) - peak)
    return (weights / jnp.where(total == 0, 1, total)).astype(dtype)


def _merge_axes(arrays: list[jax.Array]) -> list[jax.Array]:
    """Joins the neighbouring axes, the last aside, along which the same arrays broadcast."""
    axes = [axis for axis, size in enumerate(arrays[0].shape[:-1]) if size != 1]
    runs = itertools.groupby(axes, lambda axis: [array.shape[axis] == 1 for array in arrays])
    groups = [list(run) for _, run in runs]
    return [
        array.reshape(*(math.prod(array.shape[i] for i in group) for group in groups), -1)
        for array in arrays
    ]


def _native_call(
    kernels: Kernels, x: jax.Array, terms: Terms, *, scale: float, dtype: DType
) -> Any:
    merged, *others = _merge_axes(jax.tree.leaves((x, terms)))
    rows, length = math.prod(x.shape[:-1]), x.shape[-1]
    if (
        merged.ndim - 1 > _MOST_NATIVE_AXES
        or symbolic.exceeds(rows, operands.MAX_INDEX)
        or length > _LONGEST_NATIVE_ROW
    ):
        return plain(x, terms, scale=scale, dtype=dtype)
    needed = functools.partial(_native.soft_max_workspace_bytes, length=length)
    scratch = symbolic.scratch_bytes(needed, rows) if kernels.platform == "cuda" else 0
    optional = terms.mask, terms.bias, terms.slopes, terms.sinks
    y, _ = kernels.call(
        _OP,
        (jax.ShapeDtypeStruct(merged.shape, dtype), workspace(scratch)),
        merged,
        *others,
        present=presence(optional),
        scale=scale,
    )
    return y.reshape(x.shape)


def _batch(size: int, batched: Any, x: jax.Array, terms: Terms, **static: Any) -> jax.Array:
    # The terms that lack the batch axis get one of size 1, and broadcast.
    return soft_max_p(with_batch(size, batched[0], x), with_batch(1, batched[1], terms), **static)


soft_max_p = Operation(_OP, result=_result, plain=plain, native=_native_call, batch=_batch)
