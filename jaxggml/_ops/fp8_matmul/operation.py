"""The declarations of `fp8_matmul`, their forms in plain JAX and their derivative."""

from __future__ import annotations

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core import dispatch, native
from jaxggml._core.dispatch import Method
from jaxggml._core.fields import BLOCKS, FLOAT32S, FLOATS, INT32S, Kind, Result, operand
from jaxggml._core.formats.encode import E4M3_MAX
from jaxggml._core.native import Target
from jaxggml._core.stack import FLOAT32, Stack
from jaxggml._ops.mul_mat.operation import MulMat
from jaxggml._ops.mul_mat_id.operation import MulMatId
from jaxggml._ops.products import batches
from jaxggml._ops.products.base import Gated

_E4M3 = jnp.float8_e4m3fn


class _Fp8Product(Gated):
    """Without `x_scale`, each token's peak is taken to the largest FP8 value."""

    kernels = ("cuda",)
    rounds_to_fp8 = True

    def plain(self) -> jax.Array:
        return self._times(_rounded(*self._activations(), self.exact))

    def differentiable(self) -> jax.Array:
        """With a slope of 1 for the rounding, and of 0 for the saturation."""
        x, scale = self._activations()
        values = x.astype(FLOAT32)
        if scale is not None and x.dtype == _E4M3:
            return self._times(values * scale)
        if scale is not None:
            limit = E4M3_MAX * abs(scale)
            # A scale that came from the peak may round to just below it.
            values = jnp.where(abs(values) > limit * (1 + 1e-6), jnp.sign(values) * limit, values)
        rounded = _rounded(*lax.stop_gradient((x, scale)), self.exact)
        return self._times(rounded + (values - lax.stop_gradient(values)))

    def _activations(self) -> tuple[jax.Array, jax.Array | None]:
        return vars(self)["x"], vars(self)["x_scale"]

    def _times(self, x: jax.Array) -> jax.Array:
        """The same product, for activations that it need not round to FP8."""
        shared: Any = {
            name: value
            for name, value in vars(self).items()
            if name in ("w", "gate", "ids", "glu", "exact", "dtype")
        }
        return (MulMatId if "ids" in shared else MulMat)(x=x, **shared).bind()


class Fp8Matmul(_Fp8Product):
    name = "fp8_matmul"

    w: Stack = operand(BLOCKS, "*G? N K")
    gate: Stack | None = operand(BLOCKS, "*G? N K", default=None)
    x: jax.Array = operand(Kind.FLOATS_OR_FP8, "*G *M K")
    x_scale: jax.Array | None = operand(FLOAT32S, "*G? *M? 1", default=None)

    y = Result(FLOATS, "*G *M N")

    independent = "G M N"
    summed = "K"
    batch = ("M", "G")
    shares_launches = True

    def local(self) -> jax.Array:
        call, scale = (
            self.replace(w=self.w.folded(), gate=self.gate and self.gate.folded()),
            self.x_scale,
        )
        shared = scale.reshape(1, 1, 1) if scale is not None and scale.size == 1 else None

        def multiply(x: jax.Array, x_scale: jax.Array | None = shared) -> jax.Array:
            return call.replace(x=x, x_scale=x_scale).bind()

        if scale is None or shared is not None:
            return batches.by_matrix(multiply, self.w.shape, (self.x,))
        per_token = jnp.broadcast_to(scale, (*self.x.shape[:-1], 1))
        return batches.by_matrix(multiply, self.w.shape, (self.x, per_token))

    def for_kernel(self, target: Target) -> Self | None:
        if self._keeps_activations(target) or self.exact or not native.has_fp8_cores():
            return None
        return self.by(dispatch.fp8_method(target, self.x.shape[1], self.w, self.gate))

    def without_kernel(self, target: Target) -> jax.Array:
        return self._times(self.x) if self._keeps_activations(target) else self.plain()

    def _keeps_activations(self, target: Target) -> bool:
        return dispatch.keeps_activations(target, self.x.shape[1], self.x_scale is not None)


class Fp8MatmulId(_Fp8Product):
    name = "fp8_matmul_id"

    w: Stack = operand(BLOCKS, "experts N K")
    gate: Stack | None = operand(BLOCKS, "experts N K", default=None)
    ids: jax.Array = operand(INT32S, "*T used", indexes="experts")
    x: jax.Array = operand(Kind.FLOATS_OR_FP8, "*T used? K")
    x_scale: jax.Array | None = operand(FLOAT32S, "*T? used? 1", default=None)

    y = Result(FLOATS, "*T used N")

    independent = "T used N"
    summed = "experts K"
    batch = ("T", "T experts")

    def for_kernel(self, target: Target) -> Self | None:
        takes = dispatch.takes_fp8_experts(target, self.ids.shape, self.w, self.gate)
        return self.by(Method.EIGHT_BITS) if takes and not self.exact else None


def peak_scale(x: jax.Array, axis: int | None) -> jax.Array:
    peak = jnp.abs(x).max(axis, keepdims=True, initial=0).astype(jnp.float32)
    return jnp.maximum(peak / E4M3_MAX, 2.0**-126)


def _rounded(x: jax.Array, scale: jax.Array | None, exact: bool) -> jax.Array:
    """The activations as FP8 tensor cores would see them, in float32."""
    values = x.astype(jnp.float32)
    if x.dtype != _E4M3 and exact:
        if scale is None:
            return values
        return jnp.clip(values, -E4M3_MAX * abs(scale), E4M3_MAX * abs(scale))
    scale = peak_scale(x, axis=-1) if scale is None else scale
    if x.dtype != _E4M3:
        codes = jnp.clip(values / jnp.where(scale == 0, 1, scale), -E4M3_MAX, E4M3_MAX)
        # Without the barrier, XLA drops the round trip.
        values = jax.lax.optimization_barrier(codes.astype(_E4M3)).astype(jnp.float32)
    return values * scale
