"""The declarations of `mul_mat_id`, of its transposed form and of its float weights' gradient.

Each one's backward pass is the other two.
"""

from __future__ import annotations

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core import derivatives, dispatch, symbolic
from jaxggml._core.fields import BLOCKS, FLOATS, INT32S, Result, operand
from jaxggml._core.native import Target
from jaxggml._core.operation import Operation
from jaxggml._core.stack import FLOAT32, DType, Stack, is_kernel_float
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
    groups_jobs = True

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
            return _weight_gradient(cotangent, self.x, self.ids, self.w, self.exact)
        back = TransposedMulMatId(
            w=self.w, ids=self.ids, x=cotangent, exact=self.exact, dtype=self.x.dtype
        )
        if self.x.shape[1] == cotangent.shape[1]:
            return back.bind()
        # A token's experts share its x. Their parts can be past float16's range, unlike their sum.
        parts = back if self.x.dtype == jnp.bfloat16 else back.replace(dtype=FLOAT32)
        return parts.bind().sum(1, FLOAT32, keepdims=True)


class TransposedMulMatId(Operation[jax.Array]):
    """It is a primitive so that no transformation can keep the chunks that it decodes."""

    name = "transposed_mul_mat_id"

    w: Stack = operand(BLOCKS, "experts N K")
    ids: jax.Array = operand(INT32S, "*T used", indexes="experts")
    x: jax.Array = operand(FLOATS, "*T used N", activation=True)
    exact: bool
    dtype: DType

    y = Result(FLOATS, "*T used K")

    independent = "T used K"
    summed = "experts N"
    batch = ("T", "T experts")
    kernels = ("cuda",)
    needs_workspace = True

    def for_kernel(self, target: Target) -> Self | None:
        return None if self.exact else self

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
            return _weight_gradient(self.x, cotangent, self.ids, self.w, self.exact)
        return MulMatId(
            w=self.w, ids=self.ids, x=cotangent, exact=self.exact, dtype=self.x.dtype
        ).bind()


class ExpertOuterProducts(Operation[jax.Array]):
    """For each expert, the sum of `outer(left, right)` over its jobs, at the default precision."""

    name = "expert_outer_products"

    ids: jax.Array = operand(INT32S, "T used")
    left: jax.Array = operand(FLOATS, "T used N", activation=True)
    right: jax.Array = operand(FLOATS, "T used? K", activation=True)
    experts: int
    dtype: DType

    y = Result(FLOATS, "experts N K")

    kernels = ("cuda",)
    needs_workspace = True

    def for_kernel(self, target: Target) -> Self | None:
        # The kernel's scratch follows from the number of jobs, which the result does not show.
        return None if symbolic.is_symbolic(self.ids.size) else self

    def plain(self) -> jax.Array:
        w = Stack.of(self.result_types()["y"])  # type: ignore[arg-type]
        sums = weight_gradients.routed(self.left, self.right, self.ids, w, exact=False)
        return sums.astype(self.dtype)

    def transpose(self, cotangent: jax.Array) -> jax.Array:
        product = MulMatId(
            w=Stack.of(cotangent), ids=self.ids, x=self.right, exact=False, dtype=self.left.dtype
        )
        return product.bind() if derivatives.is_type(self.left) else product.transpose(self.left)


def _weight_gradient(
    dy: jax.Array, x: jax.Array, ids: jax.Array, w: Stack, exact: bool
) -> jax.Array:
    if exact or w.scale is not None or not is_kernel_float(w.data.dtype):
        return weight_gradients.routed(dy, x, ids, w, exact=exact)
    return ExpertOuterProducts(
        ids=ids, left=dy, right=x, experts=w.shape[0], dtype=w.data.dtype
    ).bind()
