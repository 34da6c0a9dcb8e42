"""Rules for the primitives that multiply by a weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._interop.view import NeedsValues, Parts, View, in_stored_order, regroup
from jaxggml._ops.mul_mat import mul_mat
from jaxggml._ops.ragged_dot import ragged_dot


def _precision(precision: Any) -> str:
    """Ours for a primitive's: whatever asks for more than the default gets exact sums."""
    each = precision if isinstance(precision, tuple) else (precision,)
    defaults = (None, lax.Precision.DEFAULT, lax.DotAlgorithmPreset.DEFAULT)
    return "default" if all(one in defaults for one in each) else "highest"


def _is_wide_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def _activations(result: Any, x: Any) -> jax.Array:
    if isinstance(x, View):
        raise NeedsValues("multiplies two quantized weights")
    if not _is_wide_float(result.dtype):
        raise NeedsValues(f"gives {result.dtype}")
    return jnp.asarray(x, x.dtype if _is_wide_float(x.dtype) else result.dtype)


def _dot_general(
    result: Any, lhs: Any, rhs: Any, *, dimension_numbers: Any, precision: Any, **_: Any
) -> jax.Array:
    summed, batch = dimension_numbers
    side = int(isinstance(rhs, View))
    x, w = (lhs, rhs) if side else (rhs, lhs)
    x = _activations(result, x)
    x_free = [a for a in range(x.ndim) if a not in (*summed[1 - side], *batch[1 - side])]
    x = jnp.transpose(x, (*x_free, *batch[1 - side], *summed[1 - side]))
    free = [a for a in range(len(w.axes)) if a not in (*summed[side], *batch[side])]
    groups = [[w.axes[a] for a in axes] for axes in (batch[side], summed[side], free)]
    y = _product(x, w, groups[0], groups[1], groups[2], _precision(precision), result.dtype)
    # dot_general puts the batch axes first, and then those of lhs.
    tokens, batches = range(len(x_free)), range(len(x_free), y.ndim - len(free))
    outputs = range(y.ndim - len(free), y.ndim)
    return y.transpose([*batches, *tokens, *outputs] if side else [*batches, *outputs, *tokens])


def _product(
    x: jax.Array,
    w: View,
    batch: Sequence[Parts],
    summed: Sequence[Parts],
    free: Sequence[Parts],
    precision: str,
    dtype: Any,
) -> jax.Array:
    """Takes `x[*tokens, *batch, *summed]` to `[*tokens, *batch, *free]`."""
    shared, inner, outer = (in_stored_order(sum(axes, ())) for axes in (batch, summed, free))
    along_blocks = set(w.columns) <= set(inner)
    if along_blocks:
        # Each matrix of a stack that is summed over gives a partial sum.
        partial, inner, rows = tuple(p for p in inner if p.axis != -1), w.columns, outer
    elif set(w.columns) <= set(outer):
        if inner and any(p.axis == -2 for p in outer) and all(p.axis < -2 for p in inner):
            # Each of the stack's matrices would be decoded for one multiplication by a number.
            raise NeedsValues("sums over neither the weight's blocks nor its rows")
        partial, rows = (), inner
    else:
        raise NeedsValues("sums over a part of the axis that the weight's blocks run along")
    extra = () if along_blocks else tuple(p for p in outer if p.axis != -1)
    outer = tuple(p for p in outer if p not in extra)
    stack = in_stored_order(shared + partial + extra)

    def multiply(x: jax.Array, *groups: Parts) -> jax.Array:
        matrices = w.arranged(*groups, rows)
        if along_blocks:
            wide = jnp.promote_types(dtype, jnp.float32) if partial else dtype
            return mul_mat(matrices, x, precision=precision, preferred_element_type=wide)
        with jax.default_matmul_precision(precision):
            return x.astype(max(x.dtype, dtype, key=lambda t: t.itemsize)) @ matrices

    if not stack:
        y = multiply(regroup(x, [*batch, *summed], [inner]))
        return regroup(y, [outer], [*batch, *free]).astype(dtype)
    tokens = x.shape[: x.ndim - len(batch) - len(summed)]
    # A stack's matrices that are neither mapped nor summed all take the same activations.
    x = jnp.broadcast_to(x[..., None], (*x.shape, math.prod(part.size for part in extra)))
    x = regroup(x, [*batch, *summed, extra], [stack, inner])
    y = multiply(x.reshape(math.prod(tokens), *x.shape[-2:]).swapaxes(0, 1), stack).swapaxes(0, 1)
    y = regroup(y.reshape(*tokens, *y.shape[1:]), [stack, outer], [*batch, *free, partial])
    return y.sum(-1).astype(dtype)


def _ragged_dot(
    result: Any,
    x: Any,
    w: Any,
    sizes: jax.Array,
    *,
    ragged_dot_dimension_numbers: Any,
    precision: Any,
    group_offset: Any,
    **_: Any,
) -> jax.Array:
    numbers = ragged_dot_dimension_numbers
    (x_summed, summed), (batch, _unused) = numbers.dot_dimension_numbers
    form = map(list, (x_summed, batch, numbers.lhs_ragged_dimensions))
    usual = list(form) == [[1], [], [0]] and len(numbers.rhs_group_dimensions) == 1
    if not (usual and isinstance(w, View) and result.ndim == 2 and group_offset is None):
        raise NeedsValues("is not of activations [M, K] and a stack of matrices")
    x = _activations(result, x)
    group, inner = numbers.rhs_group_dimensions[0], summed[0]
    experts, inputs, outputs = (w.axes[a] for a in (group, inner, 3 - group - inner))
    if inputs == w.columns:
        matrices = w.arranged(experts, outputs).mT
    elif outputs == w.columns:
        matrices = w.arranged(experts, inputs)
    else:
        raise NeedsValues("splits the axis that the weight's blocks run along")
    return ragged_dot(x, matrices, sizes, _precision(precision), result.dtype)


RULES: dict[str, Callable[..., Any]] = {
    "dot_general": _dot_general,
    "ragged_dot_general": _ragged_dot,
}
