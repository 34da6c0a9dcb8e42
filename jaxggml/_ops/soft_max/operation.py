"""The declaration of `soft_max`, and its form in plain JAX."""

from __future__ import annotations

import itertools
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxggml._core import symbolic
from jaxggml._core.checks import MAX_INDEX
from jaxggml._core.fields import BOOLS, FLOATS, Result, operand
from jaxggml._core.native import Target
from jaxggml._core.operation import Operation
from jaxggml._core.stack import DType

_MOST_NATIVE_AXES = 8  # Before the last: kMostAxes in ffi/core/soft_max.h.


class SoftMax(Operation[jax.Array]):
    name = "soft_max"

    x: jax.Array = operand(FLOATS, "*rows S")
    mask: jax.Array | None = operand(BOOLS, "*rows? S?", default=None)
    bias: jax.Array | None = operand(FLOATS, "*rows? S?", default=None)
    slopes: jax.Array | None = operand(FLOATS, "*rows? 1", default=None)  # They multiply `bias`.
    sinks: jax.Array | None = operand(FLOATS, "*rows? 1", default=None)
    scale: float
    dtype: DType

    y = Result(FLOATS, "*rows S")

    independent = "rows"
    batch = ("rows",)
    kernels = ("cpu", "cuda")
    # On CUDA every segment of a row reads the sums of all, so the cost grows with its square.
    largest = {"S": 2**22}
    needs_workspace = True

    def local(self) -> jax.Array:
        """Folds only the neighbouring axes along which the same operands broadcast."""
        arrays = jax.tree.leaves(self)
        axes = [axis for axis, size in enumerate(self.x.shape[:-1]) if size != 1]
        runs = itertools.groupby(axes, lambda axis: [array.shape[axis] == 1 for array in arrays])
        groups = [list(run) for _, run in runs]

        def folded(x: jax.Array) -> jax.Array:
            return x.reshape(*(math.prod(x.shape[i] for i in own) for own in groups), x.shape[-1])

        call: SoftMax = jax.tree.map(folded, self)
        return call.bind().reshape(self.x.shape)

    def for_kernel(self, target: Target) -> Self | None:
        rows = self.x.shape[:-1]
        too_many = len(rows) > _MOST_NATIVE_AXES or symbolic.exceeds(math.prod(rows), MAX_INDEX)
        return None if too_many else self

    def plain(self) -> jax.Array:
        z = self.scale * self.x.astype(jnp.float32)
        if self.bias is not None:
            bias = self.bias.astype(jnp.float32)
            z += bias if self.slopes is None else self.slopes * bias
            z = jnp.where(bias == -jnp.inf, -jnp.inf, z)
        if self.mask is not None:
            z = jnp.where(self.mask, z, -jnp.inf)
        # No finite logit is lower, and a hidden one minus this is not NaN.
        peak = z.max(-1, keepdims=True, initial=np.finfo(np.float32).min)
        if self.sinks is not None:
            peak = jnp.maximum(peak, self.sinks.astype(jnp.float32))
        weights = lax.exp(z - peak)
        total = weights.sum(-1, keepdims=True)
        if self.sinks is not None:
            total += lax.exp(self.sinks.astype(jnp.float32) - peak)
        return (weights / jnp.where(total == 0, 1, total)).astype(self.dtype)
