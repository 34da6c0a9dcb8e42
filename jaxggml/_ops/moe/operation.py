"""The declaration of `moe`, and its form as two products."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxggml._core import derivatives, dispatch
from jaxggml._core.fields import BLOCKS, FLOAT32S, FLOATS, INT32S, Result, operand
from jaxggml._core.native import Target
from jaxggml._core.sharding.split import Split
from jaxggml._core.stack import FLOAT32, DType, Stack
from jaxggml._ops.mul_mat.operation import MulMat
from jaxggml._ops.mul_mat_id.operation import MulMatId
from jaxggml._ops.products.base import Product

_NO_SHARED = dict.fromkeys(("shared_up", "shared_gate", "shared_down"))
_STAGE_COLUMNS = 512  # At most; see kHiddenRoomColumns.


class Moe(Product):
    """It has either `up`, perhaps with a `gate`, or `gate_up`, whose first F rows are the gate's.

    Without a gate, a product h becomes `glu(h, 1)`, or with `squared`, `glu(h, h)`.
    """

    name = "moe"

    x: jax.Array = operand(FLOATS, "*T K", activation=True)
    weights: jax.Array = operand(FLOATS, "*T used")
    ids: jax.Array = operand(INT32S, "*T used", indexes="experts")
    up: Stack | None = operand(BLOCKS, "experts F K", default=None)
    gate: Stack | None = operand(BLOCKS, "experts F K", default=None)
    gate_up: Stack | None = operand(BLOCKS, "experts twice_F K", default=None)
    down: Stack = operand(BLOCKS, "experts K F")
    shared_up: Stack | None = operand(BLOCKS, "S K", default=None)
    shared_gate: Stack | None = operand(BLOCKS, "S K", default=None)
    shared_down: Stack | None = operand(BLOCKS, "K S", default=None)
    # In place of those three, if other steps have computed the shared expert.
    shared_result: jax.Array | None = operand(FLOATS, "*T K", default=None, activation=True)
    shared_weight: jax.Array | None = operand(FLOATS, "*T", default=None, activation=True)
    squared: bool = False
    # Only `fuse` sets these, for a kernel to give `residual + factor * y`.
    residual: jax.Array | None = operand(FLOATS, "*T K", default=None, activation=True)
    factor: float = 1.0
    shared_sigmoid: bool = False  # And this, for it to take the sigmoid of `shared_weight`.

    y = Result(FLOATS, "*T K")
    hidden = Result(FLOATS, "*T used hidden_room", dtype="scratch_dtype", scratch=True)
    outputs = Result(FLOATS, "*T used K", dtype="scratch_dtype", scratch=True)
    shared_hidden = Result(FLOAT32S, "*T S", when="shared_up", scratch=True)
    shared_outputs = Result(FLOAT32S, "*T K", when="shared_up", scratch=True)

    independent = "T"
    summed = "experts F S"
    unrelated = ({"S", "experts"}, {"S", "F"})
    batch = ("T", "T experts")
    groups_jobs = True

    @property
    def scratch_dtype(self) -> Any:
        """The tensor cores round their operands as much, and long prompts wait for these bytes."""
        return jnp.dtype(jnp.bfloat16) if self.tensor_cores else FLOAT32

    @property
    def hidden_room(self) -> int:
        """For each job's hidden activations. The tensor cores read them in whole stages."""
        columns, stage = self.down.shape[2], _STAGE_COLUMNS if self.tensor_cores else 1
        return -(-columns // stage) * stage

    def coupled(self) -> set[str]:
        # Cutting merged rows would part each gate from its own row of up.
        return set() if self.gate_up is None else {"F"}

    def on_device(self, split: Split) -> jax.Array:
        down = dataclasses.replace(self.down, bias=split.once(self.down.bias, "F"))
        ids = split.own_ids(self.ids, "experts", down.shape[0])
        wide = self.replace(ids=ids, down=down, dtype=FLOAT32)
        # If both kinds of expert are split over the same axes, one sum serves both.
        if self.shared_up is None or set(split.axes("experts", "F")) == set(split.axes("S")):
            y: jax.Array = split.sum(wide.alone(), "experts", "F")
        else:
            routed = wide.replace(**_NO_SHARED, shared_weight=None)
            y = split.sum(routed.alone(), "experts", "F")
            y += self._weighted(split.sum(wide.narrowed()._shared(), "S"))
        return y.astype(self.dtype)

    def for_kernel(self, target: Target) -> Self | None:
        if self.gate_up is not None and not _halves_are_aligned(self.gate_up):
            return None
        first = self._first()
        call = self.by(
            dispatch.routed_method(target, self.ids.shape, first.w, first.gate, self.exact)
        )
        if call is None or self.shared_up is None or dispatch.takes_shared_expert(target, call):
            return call
        return None

    def without_kernel(self, target: Target) -> jax.Array:
        if self.shared_up is None:
            return self.plain()
        return self.replace(**_NO_SHARED, shared_result=self._shared()).bind()

    def plain(self) -> jax.Array:
        return self._as_products(FLOAT32)

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        return derivatives.push(lambda own: own._as_products(own.kept_dtype()), [self], [tangents])

    def _as_products(self, dtype: DType) -> jax.Array:
        """What passes between the routed experts' products has this type."""
        first = self._first().replace(dtype=dtype)
        hidden = self._activated(first.bind().astype(FLOAT32)).astype(dtype)
        outputs = first.replace(w=self.down, gate=None, x=hidden).bind().astype(FLOAT32)
        weights = jnp.where((self.ids >= 0) & (self.ids < self.down.shape[0]), self.weights, 0)
        y = (weights[..., None] * outputs).sum(1)
        shared = self.shared_result if self.shared_up is None else self._shared()
        return (y if shared is None else y + self._weighted(shared)).astype(self.dtype)

    def _first(self) -> MulMatId:
        """The product that reads `x`."""
        w = self.up or self.gate_up
        assert w is not None
        x = self.x.reshape((self.x.shape[0], 1, self.x.shape[1]))
        return MulMatId(
            w=w, gate=self.gate, ids=self.ids, x=x, glu=self.glu, exact=self.exact, dtype=FLOAT32
        )

    def _activated(self, h: jax.Array) -> jax.Array:
        """Does what the first product leaves undone, unless that has a gate of its own."""
        if self.gate_up is not None:
            return self.glu(*jnp.split(h, 2, axis=2))
        return h if self.gate is not None else self.glu(h, h if self.squared else jnp.ones_like(h))

    def _shared(self) -> jax.Array:
        """The shared expert's result, in float32."""
        assert self.shared_up is not None and self.shared_down is not None
        first = MulMat(
            w=self.shared_up,
            gate=self.shared_gate,
            x=self.x,
            glu=self.glu,
            exact=self.exact,
            dtype=FLOAT32,
        )
        hidden = first.local() if self.shared_gate is not None else self._activated(first.local())
        return first.replace(w=self.shared_down, gate=None, x=hidden).local()

    def _weighted(self, shared: jax.Array) -> jax.Array:
        weight = self.shared_weight
        return shared if weight is None else shared * weight.astype(shared.dtype)[..., None]


def _halves_are_aligned(merged: Stack) -> bool:
    """Whether the kernels can take the halves as two stacks: on 16 bytes, and on a scale's tile."""
    rows = merged.shape[1] // 2
    tiled = merged.scale is not None and merged.scale.shape[1:] not in ((1, 1), (2 * rows, 1))
    return rows % (128 if tiled else 16) == 0
