"""The declaration of `set_rows`, its form in plain JAX and its derivative."""

from __future__ import annotations

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core import scales, stack, symbolic
from jaxggml._core.fields import BLOCKS, FLOATS, INT32S, Result, operand
from jaxggml._core.formats.encode import encode
from jaxggml._core.native import Target
from jaxggml._core.operation import Operation
from jaxggml._core.stack import Stack
from jaxggml._ops.quantize.operation import kernels_can_encode
from jaxggml._ops.set_rows.scatter import indices, one_by_one, places, row_numbers, scatter


class SetRows(Operation[jax.Array]):
    """Gives the table's new blocks. Its scale stays as it is."""

    name = "set_rows"

    ids: jax.Array = operand(INT32S, "*outer? writes", indexes="entries")
    w: Stack = operand(BLOCKS, "*outer entries *inner K")
    rows: jax.Array = operand(FLOATS, "*outer writes *inner K")
    fitted: bool = False  # For `rope_store`'s plain form; see `encode`.
    distinct: bool = False  # Whether no id in range repeats, which spares plain JAX two sorts.

    written = Result(BLOCKS, updates="w")

    independent = "outer entries inner K"
    batch = ("outer",)
    kernels = ("cpu", "cuda")
    needs_workspace = True

    def narrowed(self) -> Self:
        # By way of float32, float64 rows would be rounded twice, or needlessly.
        if self.w.qtype is None:
            return self
        if self.rows.dtype == jnp.float64 and not self.w.qtype.is_quantized:
            return self.replace(rows=self.rows.astype(self.w.data.dtype))
        return super().narrowed()

    def local(self) -> jax.Array:
        # The table keeps its own shape, because XLA may copy a reshaped one.
        ids, outer = self.ids, self.rows.shape[: self.ids.ndim - 1]
        if math.prod(ids.shape[:-1]) != 1:
            ids = jnp.broadcast_to(ids, (*outer, ids.shape[-1]))
        return self.replace(ids=ids).bind()

    def for_kernel(self, target: Target) -> Self | None:
        # The CUDA kernel's scratch follows from the number of writes.
        unsized = target.platform == "cuda" and symbolic.is_symbolic(self.ids.shape[-1])
        return None if unsized or self.fitted or not kernels_can_encode(self.rows) else self

    def plain(self) -> jax.Array:
        w, rows, axis = self.w, self.rows, self.ids.ndim - 1
        if self.ids.size == 0:
            return w.data
        ids = self._places()
        if w.scale is not None:
            numbers = indices(rows.shape[:-1])
            entries = jnp.expand_dims(ids, range(axis + 1, rows.ndim - 1))
            place = (*numbers[:axis], entries, *numbers[axis + 1 :])
            targets = row_numbers(place, w.shape[:-1]).ravel()
            factors = scales.of_rows(stack.fold(w.scale), targets, *w.shape[-2:])
            rows = scales.divide(rows, factors.reshape(*rows.shape[:-1], -1))
        if w.format.is_quantized:
            rows = lax.bitcast_convert_type(encode(rows, w.format, self.fitted), w.data.dtype)
        rows = rows.astype(w.data.dtype)
        if w.data.dtype not in (jnp.bfloat16, jnp.float8_e4m3fn):
            return scatter(w.data, ids, rows)
        # To scatter these types, XLA's CPU backend widens the whole array.
        result: jax.Array = lax.platform_dependent(
            w.data, ids, rows, cpu=one_by_one, default=scatter
        )
        return result

    def differentiable(self) -> jax.Array:
        if self.ids.size == 0:
            return self.w.data
        return scatter(self.w.data, self._places(), self.rows.astype(self.w.data.dtype))

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        if self.w.format.is_quantized and tangents.rows is not None:
            # A zero would silently cut the keys and values out of a model's gradient.
            raise TypeError(
                f"rows that set_rows or rope_store encodes as {self.w.qtype} have no derivative; "
                "use an F32, F16 or BF16 table, or pass the rows through jax.lax.stop_gradient"
            )
        return (self.bind(), None) if self.w.data.dtype == jnp.uint8 else super().jvp(tangents)

    def _places(self) -> jax.Array:
        rank = self.ids.ndim
        return places(self.ids, self.w.shape[rank - 1], self.rows.shape[:rank], self.distinct)
