"""The `@` operator between a `QuantizedArray` and an array, with NumPy's broadcasting."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxggml._core import checks
from jaxggml._core.array import QuantizedArray
from jaxggml._core.eager import checked_once
from jaxggml._ops.mul_mat.operation import MulMat, TransposedMulMat
from jaxggml._ops.products.base import as_stacks


@checked_once()
def array_times_weights(left: ArrayLike, w: QuantizedArray) -> jax.Array:
    x = checks.as_floats("matmul", "the other operand", left)
    checks.check_whole_blocks("matmul", "w", w)
    _check_shapes(x.shape, w.shape)
    y: jax.Array = _multiply(x, w, checks.is_exact("matmul", None))
    return y


@checked_once()
def weights_times_array(w: QuantizedArray, right: ArrayLike) -> jax.Array:
    x = checks.as_floats("matmul", "the other operand", right)
    checks.check_whole_blocks("matmul", "w", w)
    _check_shapes(w.shape, x.shape)
    y = array_times_weights(x.mT if x.ndim > 1 else x, w.mT if w.ndim > 1 else w)
    return y.mT if min(x.ndim, w.ndim) > 1 else y


def _check_shapes(left: tuple[int, ...], right: tuple[int, ...]) -> None:
    batches = zip(reversed(left[:-2]), reversed(right[:-2]), strict=False)
    broadcasts = all(a == b or 1 in (a, b) for a, b in batches)
    if not (left and right and left[-1] == right[-2:][0] and broadcasts):
        raise ValueError(f"matmul: cannot multiply shapes {left} and {right}")


# Under jit, giving the weights more axes copies nothing.
@functools.partial(jax.jit, static_argnums=2, inline=True)
def _multiply(left: jax.Array, right: QuantizedArray, exact: bool) -> jax.Array:
    x, w = jnp.atleast_2d(left), right if right.ndim > 1 else right[None].mT
    stored = w.mT if w.transposed else w
    if w.ndim > 2:
        x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape[:-2], w.shape[:-2]) + x.shape[-2:])
        stored = stored[(None,) * (x.ndim - w.ndim)]
    product = MulMat if w.transposed else TransposedMulMat
    dtype = checks.result_dtype("matmul", x, None)
    y = product(w=as_stacks("matmul", stored)[0], x=x, exact=exact, dtype=dtype)()
    return y.squeeze([-2] * (left.ndim == 1) + [-1] * (right.ndim == 1))
