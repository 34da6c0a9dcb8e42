"""The declarations of `mul_mat_id` and of its transposed form, each the other's backward pass."""

from __future__ import annotations

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core import derivatives, dispatch
from jaxggml._core.fields import BLOCKS, FLOATS, INT32S, Result, operand
from jaxggml._core.native import Target
from jaxggml._core.operation import Operation
from jaxggml._core.stack import FLOAT32, DType, Stack
from jaxggml._ops.products import transposed, weight_gradients
from jaxggml._ops.products.base import Gated
from jaxggml._ops.products.by_expert import by_expert
from jaxggml._ops.products.dense import dense_product
from jaxggml._ops.products.derivatives import check_linear, product_jvp


class MulMatId(Gated):
    name = "mul_mat_id"

    w: Stack = operand(BLOCKS, "experts N K")
    gate: Stack | None = operand(BLOCKS, "experts N K", default=None)
    ids: jax.Array = operand(INT32S, "*T used", indexes="experts")
    x: jax.Array = operand(FLOATS, "*T used? K", activation=True)

    y = Result(FLOATS, "*T used N")

    independent = "T used N"
    summed = "experts K"
    batch = ("T", "T experts")

    def for_kernel(self, target: Target) -> Self | None:
        return self.by(
            dispatch.routed_method(target, self.ids.shape, self.w, self.gate, self.exact)
        )

    def plain(self) -> jax.Array:
        experts, rows, _ = self.w.shape
        if experts == 0:
            return jnp.zeros((*self.ids.shape, rows), self.dtype)

        def multiply(x: jax.Array, expert: jax.Array) -> jax.Array:
            stacks = self.w, self.gate
            w, gate = jax.tree.map(lambda each: lax.dynamic_slice_in_dim(each, expert, 1), stacks)
            return dense_product(x[None], w, gate, self)[0]

        return by_expert(multiply, self.x, self.ids, experts)

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        return product_jvp(self, tangents)

    def transpose(self, cotangent: jax.Array) -> jax.Array:
        check_linear(self.w, self.gate)
        if not derivatives.is_type(self.x):
            return weight_gradients.routed(cotangent, self.x, self.ids, self.w, exact=self.exact)
        back = TransposedMulMatId(
            w=self.w, ids=self.ids, x=cotangent, exact=self.exact, dtype=self.x.dtype
        )
        if self.x.shape[1] == cotangent.shape[1]:
            return back.bind()
        # A token's experts share its x.
        return back.replace(dtype=FLOAT32).bind().sum(1, keepdims=True)


class TransposedMulMatId(Operation[jax.Array]):
    """It is a primitive so that no transformation can keep the chunks that it decodes."""

    name = "transposed_mul_mat_id"

    w: Stack = operand(BLOCKS, "experts N K")
    ids: jax.Array = operand(INT32S, "*T used", indexes="experts")
    x: jax.Array = operand(FLOATS, "*T used N")
    exact: bool
    dtype: DType

    y = Result(FLOATS, "*T used K")

    independent = "T used K"
    summed = "experts N"
    batch = ("T", "T experts")

    def plain(self) -> jax.Array:
        return transposed.by_expert(self.x, self.ids, self.w, self.exact, self.dtype, None)

    def without_kernel(self, target: Target) -> jax.Array:
        return transposed.by_expert(
            self.x, self.ids, self.w, self.exact, self.dtype, target.platform
        )

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        return product_jvp(self, tangents)

    def transpose(self, cotangent: jax.Array) -> jax.Array:
        if not derivatives.is_type(self.x):
            return weight_gradients.routed(self.x, cotangent, self.ids, self.w, exact=self.exact)
        return MulMatId(
            w=self.w, ids=self.ids, x=cotangent, exact=self.exact, dtype=self.x.dtype
        ).bind()
