"""The declarations of `mul_mat` and of its transposed form, each the other's backward pass."""

from __future__ import annotations

from typing import Any, Self

import jax

from jaxggml._core import derivatives, dispatch
from jaxggml._core.fields import BLOCKS, FLOATS, Result, operand
from jaxggml._core.native import Target
from jaxggml._core.operation import Operation
from jaxggml._core.stack import DType, Stack
from jaxggml._ops.products import batches, transposed, weight_gradients
from jaxggml._ops.products.base import Gated
from jaxggml._ops.products.dense import dense_product
from jaxggml._ops.products.derivatives import check_linear, product_jvp


class MulMat(Gated):
    """Each batch axis of the weights divides that of `x`, until `local` has made them equal."""

    name = "mul_mat"

    w: Stack = operand(BLOCKS, "*G? N K")
    gate: Stack | None = operand(BLOCKS, "*G? N K", default=None)
    x: jax.Array = operand(FLOATS, "*G *M K", activation=True)
    # Only `fuse` sets these, for a kernel to give `residual + factor * y`, or `factor * y`.
    residual: jax.Array | None = operand(FLOATS, "*G *M N", default=None, activation=True)
    factor: float = 1.0

    y = Result(FLOATS, "*G *M N")

    independent = "G M N"
    summed = "K"
    batch = ("M", "G")
    shares_launches = True

    def local(self) -> jax.Array:
        w, gate = self.w.folded(), self.gate and self.gate.folded()
        return batches.by_matrix(
            lambda x: self.replace(w=w, gate=gate, x=x).bind(), self.w.shape, (self.x,)
        )

    def for_kernel(self, target: Target) -> Self | None:
        return self.by(dispatch.method(target, self.x.shape[1], self.w, self.gate, self.exact))

    def plain(self) -> jax.Array:
        return dense_product(self.x, self.w, self.gate, self)

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        return product_jvp(self, tangents)

    def transpose(self, cotangent: jax.Array) -> jax.Array:
        check_linear(self.w, self.gate)
        if not derivatives.is_type(self.x):
            return weight_gradients.dense(cotangent, self.x, self.w, exact=self.exact)
        return TransposedMulMat(w=self.w, x=cotangent, exact=self.exact, dtype=self.x.dtype).bind()


class TransposedMulMat(Operation[jax.Array]):
    """`x @ w`. It is a primitive so that no transformation can keep the chunks that it decodes."""

    name = "transposed_mul_mat"

    w: Stack = operand(BLOCKS, "*G? N K")
    x: jax.Array = operand(FLOATS, "*G *M N")
    exact: bool
    dtype: DType

    y = Result(FLOATS, "*G *M K")

    independent = "G M K"
    summed = "N"
    batch = ("M", "G")

    def local(self) -> jax.Array:
        (*batch, rows, columns), w = self.w.shape, self.w.folded()
        return batches.by_matrix(
            lambda x: self.replace(w=w, x=x).bind(), (*batch, columns, rows), (self.x,)
        )

    def plain(self) -> jax.Array:
        return transposed.by_matrix(self.x, self.w, self.exact, self.dtype, None)

    def without_kernel(self, target: Target) -> jax.Array:
        return transposed.by_matrix(self.x, self.w, self.exact, self.dtype, target.platform)

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        return product_jvp(self, tangents)

    def transpose(self, cotangent: jax.Array) -> jax.Array:
        if not derivatives.is_type(self.x):
            return weight_gradients.dense(self.x, cotangent, self.w, exact=self.exact)
        return MulMat(w=self.w, x=cotangent, exact=self.exact, dtype=self.x.dtype).bind()
