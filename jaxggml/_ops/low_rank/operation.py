"""The declarations of `low_rank`, of its tangent and of that one's transpose.

As two products, an adapter is six thin ones in a training step, and XLA would tune each. The
tangent is a primitive so that its transpose can be one native call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxggml._core import derivatives, dispatch, symbolic
from jaxggml._core.fields import FLOATS, INT32S, Result, operand
from jaxggml._core.native import Target
from jaxggml._core.operation import Operation
from jaxggml._core.stack import DType, Stack
from jaxggml._ops.mul_mat.operation import MulMat
from jaxggml._ops.mul_mat_id.operation import MulMatId
from jaxggml._ops.products.base import Product

# As in ffi/cuda/low_rank/pass.h.
_MOST_RANK = 64
_FEW_JOBS = 32  # Each of these reads the factors for itself.
# The tiled kernel packs all experts' factors. With fewer jobs for each, two products are as quick.
_TILED_JOBS_PER_EXPERT = 8


class _Factors(Operation[Any]):
    """Without ids, there is one expert, which each token uses once."""

    down: jax.Array = operand(FLOATS, "experts R K")
    up: jax.Array = operand(FLOATS, "experts N R")
    ids: jax.Array | None = operand(
        INT32S, "*T used", indexes="experts", activation=True, default=None
    )
    x: jax.Array = operand(FLOATS, "*T used? K", activation=True)
    exact: bool
    dtype: DType

    @property
    def jobs(self) -> int:
        return self.x.shape[0] if self.ids is None else self.ids.size

    def fits_kernels(self) -> bool:
        (_, rank, columns), rows = self.down.shape, self.up.shape[1]
        is_known = not symbolic.is_symbolic(self.jobs)
        return is_known and rank <= _MOST_RANK and columns % 8 == 0 and rows % 8 == 0

    def as_products(self, down: jax.Array, up: jax.Array, x: jax.Array) -> jax.Array:
        x = x.reshape(1, x.shape[0], x.shape[2]) if self.ids is None else x
        for factor in (down, up):
            given: Any = {"w": Stack.of(factor), "x": x, "exact": self.exact, "dtype": self.dtype}
            x = (MulMat(**given) if self.ids is None else MulMatId(**given, ids=self.ids)).bind()
        return x.reshape(x.shape[1], 1, x.shape[2]) if self.ids is None else x


class LowRank(_Factors, Product):
    name = "low_rank"

    # Only `fuse` sets these, for a kernel to give `residual + factor * y`.
    residual: jax.Array | None = operand(FLOATS, "*T used N", default=None, activation=True)
    factor: float = 1.0

    y = Result(FLOATS, "*T used N")

    independent = "T used N"
    summed = "experts K"
    batch = ("T",)
    kernels = ("cuda",)
    shares_launches = True

    @staticmethod
    def share_a_launch(terms: Sequence[LowRank]) -> bool:
        """Whether the kernel for a few jobs can run these as one."""
        alike = all(not term.tensor_cores and term.jobs == terms[0].jobs for term in terms)
        return alike and len(terms) <= dispatch.MOST_JOINED_PRODUCTS

    def workspace_is_capped(self) -> bool:
        return False

    def for_kernel(self, target: Target) -> Self | None:
        if not self.fits_kernels():
            return None
        # Without Hopper's clusters, every thread block would have to read all of `down`.
        if self.jobs <= _FEW_JOBS:
            return self if target.path == "hopper" else None
        fills_tiles = self.jobs >= _TILED_JOBS_PER_EXPERT * self.down.shape[0]
        return self.replace(tensor_cores=True) if fills_tiles and not self.exact else None

    def plain(self) -> jax.Array:
        return self.as_products(self.down, self.up, self.x)

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        if self.exact or 0 in (self.jobs, self.down.size, self.up.size):
            return derivatives.push(LowRank.plain, [self], [tangents])
        moving = {"d_down": tangents.down, "d_up": tangents.up, "d_x": tangents.x}
        return self.bind(), LowRankTangent(**self.fields_of(_Factors), **moving).bind()


class LowRankTangent(_Factors):
    """Linear in the tangents of the factors and of `x`, of which any may be left out."""

    name = "low_rank_tangent"

    d_down: jax.Array | None = operand(FLOATS, "experts R K", default=None)
    d_up: jax.Array | None = operand(FLOATS, "experts N R", default=None)
    d_x: jax.Array | None = operand(FLOATS, "*T used? K", default=None)

    dy = Result(FLOATS, "*T used N")

    batch = ("T",)
    widens_operands = False

    def plain(self) -> Any:
        tangents = self.d_down, self.d_up, self.d_x
        return derivatives.push(self.as_products, (self.down, self.up, self.x), tangents)[1]

    def cotangents(self, of_results: Sequence[jax.Array | None]) -> list[jax.Array | None]:
        if (dy := of_results[0]) is None:
            return [None] * len(jax.tree.leaves(self))
        d_down, d_up, dx = LowRankBackward(**self.fields_of(_Factors), dy=dy).bind()
        if dx.shape != self.x.shape:  # A token's experts share its x.
            dx = dx.sum(1, jnp.float32, keepdims=True)
        tangents = self.d_down, self.d_up, self.d_x
        return derivatives.of_last_operands(self, tangents, (d_down, d_up, dx))


class LowRankBackward(_Factors):
    """Its `dx` has a row for each job."""

    name = "low_rank_backward"

    dy: jax.Array = operand(FLOATS, "*T used N", activation=True)

    d_down = Result(FLOATS, "experts R K", dtype="down")
    d_up = Result(FLOATS, "experts N R", dtype="up")
    dx = Result(FLOATS, "*T used K", dtype="x")

    kernels = ("cuda",)
    needs_workspace = True
    widens_operands = False

    def for_kernel(self, target: Target) -> Self | None:
        return self if self.fits_kernels() else None

    def plain(self) -> Any:
        x = jnp.broadcast_to(self.x, (*self.dy.shape[:2], self.x.shape[2]))
        return jax.vjp(self.as_products, self.down, self.up, x)[1](self.dy)
