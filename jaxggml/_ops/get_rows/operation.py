"""The declaration of `get_rows`, its form in plain JAX and its derivative."""

from __future__ import annotations

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp

from jaxggml._core import checks, scales
from jaxggml._core.fields import BLOCKS, FLOATS, INT32S, Result, operand
from jaxggml._core.formats.decode import decode
from jaxggml._core.native import Target
from jaxggml._core.operation import Operation
from jaxggml._core.sharding.partition import Partitioned
from jaxggml._core.stack import FLOAT32, DType, Stack


class GetRows(Operation[jax.Array]):
    """The ids count rows through all of the leading axes."""

    name = "get_rows"

    w: Stack = operand(BLOCKS, "*rows K")
    ids: jax.Array = operand(INT32S, "*chosen", indexes="rows")
    dtype: DType

    y = Result(FLOATS, "*chosen K")

    batch = ("chosen", "chosen rows")
    kernels = ("cpu", "cuda")

    def plain(self) -> jax.Array:
        w, ids, (count, rows, k) = self.w, self.ids, self.w.shape
        if count * rows == 0:
            return jnp.zeros((ids.shape[0], k), self.dtype)
        safe = jnp.clip(ids, 0, count * rows - 1)
        values = decode(w.data.reshape(count * rows, -1)[safe], w.format)
        if w.scale is not None:
            values *= scales.of_rows(w.scale, safe, rows, k)
        return jnp.where((ids == safe)[:, None], values, 0).astype(self.dtype)

    def for_kernel(self, target: Target) -> Self | None:
        # Single floats need only a gather and a cast, which XLA fuses.
        return self if self.w.format.block_size > 1 else None

    def differentiable(self) -> jax.Array:
        count, rows, columns = self.w.shape
        if self.w.scale is None or count * rows == 0:
            return self.plain()
        values = self.replace(w=dataclasses.replace(self.w, scale=None), dtype=FLOAT32).bind()
        factors = scales.of_rows(self.w.scale, self.ids.clip(0, count * rows - 1), rows, columns)
        return (values * factors).astype(self.dtype)


class GetAlongAxis(Partitioned[jax.Array]):
    """The ids choose from one axis, as in `jnp.take`."""

    name = "get_rows"

    w: Stack = operand(BLOCKS, "*outer rows *inner K")
    ids: jax.Array = operand(INT32S, "*chosen", indexes="rows")
    axis: int
    dtype: DType

    y = Result(FLOATS, "*outer *chosen *inner K")

    independent = "outer chosen inner K"
    summed = "rows"

    def known_ranks(self) -> dict[str, int]:
        return {"outer": self.axis}

    def local(self) -> jax.Array:
        shape, ids = self.w.shape, self.ids.ravel()
        outer, size, inner = (
            math.prod(shape[: self.axis]),
            shape[self.axis],
            shape[self.axis + 1 : -1],
        )
        if self.axis:
            ids = checks.offset_ids(jnp.broadcast_to(ids, (outer, ids.size)), size)
        if inner:
            first = jnp.where((ids >= 0) & (ids < outer * size), ids, -1).reshape(-1, 1)
            ids = first * math.prod(inner) + jnp.arange(math.prod(inner), dtype=jnp.int32)[None]
        rows = GetRows(w=self.w, ids=ids, dtype=self.dtype).local()
        return rows.reshape(self.result_types()["y"].shape)
