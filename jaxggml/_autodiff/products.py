"""Derivatives of the products.

Without a bias or a gate, a product is linear in its activations, in float weights and in a scale.
So its tangent is a sum of more such products, and it and its transposed form are each other's
backward pass. The rest is built from those.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._array import QuantizedArray
from jaxggml._autodiff import rules, transposed, weights
from jaxggml._formats.encode import E4M3_MAX
from jaxggml._ops import batches, fp8_matmul, matmul, moe, product, ragged_dot
from jaxggml._ops.glu import Glu
from jaxggml._ops.mul_mat import mul_mat_p
from jaxggml._ops.mul_mat_id import mul_mat_id_p
from jaxggml._ops.operands import DType, Stack
from jaxggml._ops.primitive import Operation
from jaxggml._ops.product import Options

_FLOAT32 = jnp.dtype(jnp.float32)


def _linear(exact: bool, dtype: DType) -> Options:
    return Options(Glu("swiglu"), exact, dtype)


class _Family(NamedTuple):
    """The rules of a product and its transposed form. Ids, if any, come before the stack."""

    forward: Operation[jax.Array]
    backward: Operation[jax.Array]
    to_weights: Callable[..., jax.Array]

    def define(self) -> None:
        rules.define(self.forward, self.forward_jvp)
        rules.define(self.backward, self.backward_jvp)
        rules.define_transpose(self.forward, self.forward_transpose)
        rules.define_transpose(self.backward, self.backward_transpose)

    def forward_jvp(self, operands: Any, tangents: Any, *, options: Options) -> tuple[Any, Any]:
        (x, *ids, w, gate), (dx, *_, dw, _) = operands, tangents
        if gate is not None or options.merged:  # The fused kernel keeps neither sum.
            return rules.push(functools.partial(self._gated, options), operands, tangents)
        y = self.forward(*operands, options=options)
        pairs = _moved(x, dataclasses.replace(w, bias=None), dx, dw)
        terms = [self.forward(x, *ids, w, None, options=options) for x, w in pairs]
        if dw.bias is not None:
            terms.append(jnp.broadcast_to(_by_job(dw.bias, *ids), y.shape).astype(y.dtype))
        return y, functools.reduce(operator.add, terms)

    def backward_jvp(self, operands: Any, tangents: Any, *, options: Options) -> tuple[Any, Any]:
        dy, *ids, w = operands
        pairs = _moved(dy, w, tangents[0], tangents[-1])
        terms = [self.backward(dy, *ids, w, options=options) for dy, w in pairs]
        return self.backward(*operands, options=options), functools.reduce(operator.add, terms)

    def forward_transpose(self, dy: jax.Array, x: Any, *rest: Any, options: Options) -> jax.Array:
        *ids, w, gate = rest
        if gate is not None or options.merged or w.bias is not None:
            raise TypeError("a product with a bias or a gate is not linear, so it has no transpose")
        if not rules.is_type(x):
            return self.to_weights(dy, x, *ids, w, exact=options.exact)
        if x.shape[1] == dy.shape[1]:
            return self.backward(dy, *ids, w, options=_linear(options.exact, x.dtype))
        by_job = self.backward(dy, *ids, w, options=_linear(options.exact, _FLOAT32))
        return by_job.sum(1, keepdims=True)  # A token's experts share its x.

    def backward_transpose(self, x: jax.Array, dy: Any, *rest: Any, options: Options) -> jax.Array:
        if not rules.is_type(dy):
            return self.to_weights(dy, x, *rest, exact=options.exact)
        return self.forward(x, *rest, None, options=_linear(options.exact, dy.dtype))

    def _gated(self, options: Options, *operands: Any) -> jax.Array:
        (*inputs, up, gate), wide = operands, _linear(options.exact, _FLOAT32)
        sums = [self.forward(*inputs, w, None, options=wide) for w in (gate, up) if w is not None]
        halves = jnp.split(sums[0], 2, axis=2) if options.merged else sums
        return options.glu(*halves).astype(options.dtype)


def _moved(x: jax.Array, w: Stack, dx: Any, dw: Stack) -> Iterator[tuple[jax.Array, Stack]]:
    """The operands of each term of a tangent: one of them gives way to its own tangent."""
    if dx is not None:
        yield dx, w
    if dw.data is not None:
        yield x, dataclasses.replace(w, data=dw.data)
    if dw.scale is not None:
        yield x, dataclasses.replace(w, scale=dw.scale)


def _by_job(bias: jax.Array, ids: jax.Array | None = None) -> jax.Array:
    """`bias[G, N]`, in a form that broadcasts against the product."""
    bias, count = bias.astype(_FLOAT32), bias.shape[0]
    if ids is None:
        return bias[:, None]
    if count == 0:
        return bias.sum(0)
    return bias.at[jnp.where(ids < 0, count, ids)].get(mode="fill", fill_value=0)


def _across_blocks(x: jax.Array, w: QuantizedArray, exact: bool) -> jax.Array:
    batch = jnp.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    narrowed, options = product.for_kernels(x, _linear(exact, x.dtype))

    def multiply(rows: jax.Array) -> jax.Array:
        return transposed.dense_p(rows, Stack.of(w), options=options)

    matrices = *[1] * (len(batch) + 2 - w.ndim), *w.mT.shape
    rows = jnp.broadcast_to(narrowed, batch + x.shape[-2:])
    return batches.by_matrix(multiply, matrices, (rows,)).astype(x.dtype)


def _across_groups(
    x: jax.Array, w: QuantizedArray, ids: jax.Array, exact: bool, dtype: DType
) -> jax.Array:
    rows, options = product.for_kernels(x[:, None], _linear(exact, dtype))
    return transposed.routed_p(rows, ids, Stack.of(w), options=options)[:, 0].astype(dtype)


def _moe(operands: Any, tangents: Any, *, options: Options) -> tuple[Any, Any]:
    return rules.push(functools.partial(moe.in_steps, options=options), operands, tangents)


def _straight_through(
    x: jax.Array, scale: jax.Array | None, up: Stack, gate: Stack | None, options: Options
) -> jax.Array:
    """`fp8_matmul`, with a slope of 1 for its rounding and of 0 for its saturation."""
    values = x.astype(_FLOAT32)
    if scale is not None and x.dtype == jnp.float8_e4m3fn:
        return mul_mat_p(values * scale, up, gate, options=options)
    if scale is not None:
        limit = E4M3_MAX * abs(scale)
        # A scale that came from the peak may round to just below it.
        values = jnp.where(abs(values) > limit * (1 + 1e-6), jnp.sign(values) * limit, values)
    rounded = fp8_matmul.rounded(*lax.stop_gradient((x, scale)), options.exact)
    return mul_mat_p(rounded + (values - lax.stop_gradient(values)), up, gate, options=options)


_Family(mul_mat_p, transposed.dense_p, weights.dense).define()
_Family(mul_mat_id_p, transposed.routed_p, weights.routed).define()
rules.define(moe.moe_p, _moe)
rules.define_like(fp8_matmul.fp8_matmul_p, _straight_through)
rules.define_custom(matmul.in_chunks, _across_blocks)
rules.define_custom(ragged_dot.by_group, _across_groups)
