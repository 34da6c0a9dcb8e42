"""The declarations of `quantize`: by a format's own encoder, or by a search."""

from __future__ import annotations

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml._core import native, scales, symbolic
from jaxggml._core.checks import MAX_INDEX
from jaxggml._core.fields import BLOCKS, FLOAT32S, FLOATS, Kind, Result, operand
from jaxggml._core.formats.encode import encode
from jaxggml._core.native import Target
from jaxggml._core.operation import Operation
from jaxggml._core.qtype import QType


class _Encoding(Operation[jax.Array]):
    x: jax.Array = operand(FLOATS, "*rows K")
    qtype: QType

    blocks = Result(BLOCKS, "*rows K", dtype="qtype")

    independent = "rows K"
    batch = ("rows",)

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        if tangents.x is not None:
            raise TypeError(
                f"quantize: rounding to {self.qtype} has no derivative; pass x through "
                "jax.lax.stop_gradient first"
            )
        return self.bind(), None


class Quantize(_Encoding):
    name = "quantize"

    scale: jax.Array | None = operand(Kind.SCALE, "*rows K", default=None)

    kernels = ("cpu", "cuda")

    def block_layouts(self) -> dict[str, tuple[QType, jax.Array | None]]:
        return {"x": (self.qtype, self.scale)}

    def local(self) -> jax.Array:
        return self.bind()  # A scale's tiles would not survive folding.

    def plain(self) -> jax.Array:
        return encode(_unscaled(self.x, self.scale), self.qtype)

    def for_kernel(self, target: Target) -> Self | None:
        return self if kernels_can_encode(self.x) else None


class Search(_Encoding):
    """Only the CPU has its kernels, so other platforms call back to the host."""

    name = "search"

    importance: jax.Array | None = operand(FLOAT32S, "*rows? K", default=None)
    scale: jax.Array | None = operand(Kind.SCALE, "*rows K", default=None, native=False)

    kernels = ("cpu",)

    def block_layouts(self) -> dict[str, tuple[QType, jax.Array | None]]:
        return {"x": (self.qtype, self.scale)}

    def local(self) -> jax.Array:
        x, importance = _unscaled(self.x, self.scale), self.importance
        if importance is not None and x.ndim > 2:  # The kernels take one row for each matrix.
            importance = jnp.broadcast_to(importance, (*x.shape[:-2], *importance.shape[-2:]))
        return self.replace(x=x, scale=None, importance=importance).bind()

    def plain(self) -> jax.Array:
        run, result, qtype = native.host_search(), self.result_types()["blocks"], self.qtype

        def callback(*operands: Any) -> np.ndarray[Any, Any]:
            out = np.empty(result.shape, np.uint8)
            matrices = (np.asarray(a, np.float32).reshape(-1, a.shape[-1]) for a in operands)
            run(int(qtype), out.reshape(-1, out.shape[-1]), *matrices)
            return out

        blocks: jax.Array = jax.pure_callback(callback, result, *jax.tree.leaves(self))
        return blocks


def _unscaled(x: jax.Array, scale: jax.Array | None) -> jax.Array:
    return x if scale is None else scales.divide(x, scales.of_values(scale, x.shape))


def kernels_can_encode(x: jax.Array) -> bool:
    """They count the pieces of up to 32 values in a row with 31 bits."""
    pieces = math.prod(x.shape[:-1]) * symbolic.ceil_div(x.shape[-1], 32)
    return not symbolic.exceeds(pieces, MAX_INDEX)
