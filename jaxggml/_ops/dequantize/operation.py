"""The declaration of `dequantize`, its form in plain JAX and its derivative."""

from __future__ import annotations

import dataclasses
from typing import Self

import jax

from jaxggml._core import scales
from jaxggml._core.fields import BLOCKS, FLOATS, Result, operand
from jaxggml._core.formats.decode import decode
from jaxggml._core.native import Target
from jaxggml._core.operation import Operation
from jaxggml._core.stack import FLOAT32, DType, Stack


class Dequantize(Operation[jax.Array]):
    name = "dequantize"

    w: Stack = operand(BLOCKS, "*rows K")
    dtype: DType

    y = Result(FLOATS, "*rows K")

    independent = "rows K"
    batch = ("rows",)
    kernels = ("cpu", "cuda")

    def plain(self) -> jax.Array:
        return self._scaled(decode(self.w.data, self.w.format))

    def for_kernel(self, target: Target) -> Self | None:
        # Single floats need only a cast, which XLA fuses into whatever reads them.
        return self if self.w.format.block_size > 1 else None

    def differentiable(self) -> jax.Array:
        if self.w.scale is None:
            return self.w.data.astype(self.dtype)  # Without a scale, only floats can move.
        unscaled = dataclasses.replace(self.w, scale=None)
        return self._scaled(Dequantize(w=unscaled, dtype=FLOAT32).bind())

    def _scaled(self, values: jax.Array) -> jax.Array:
        if self.w.scale is not None:
            values *= scales.of_values(self.w.scale, self.w.shape)
        return values.astype(self.dtype)
