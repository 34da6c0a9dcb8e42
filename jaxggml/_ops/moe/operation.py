"""The declaration of `moe`, and its form as two products."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxggml._core import derivatives, dispatch
from jaxggml._core.fields import BLOCKS, FLOATS, INT32S, Result, operand
from jaxggml._core.native import Target
from jaxggml._core.sharding.split import Split
from jaxggml._core.stack import FLOAT32, Stack
from jaxggml._ops.mul_mat.operation import MulMat
from jaxggml._ops.mul_mat_id.operation import MulMatId
from jaxggml._ops.products.base import Product


class Moe(Product):
    """It has either `up` and `gate`, or `gate_up`, whose first F rows are the gate's."""

    name = "moe"

    x: jax.Array = operand(FLOATS, "*T K", activation=True)
    weights: jax.Array = operand(FLOATS, "*T used")
    ids: jax.Array = operand(INT32S, "*T used", indexes="experts")
    up: Stack | None = operand(BLOCKS, "experts F K", default=None)
    gate: Stack | None = operand(BLOCKS, "experts F K", default=None)
    gate_up: Stack | None = operand(BLOCKS, "experts twice_F K", default=None)
    down: Stack = operand(BLOCKS, "experts K F")
    # `local` multiplies by the shared expert, whose result the kernel then adds.
    shared_up: Stack | None = operand(BLOCKS, "S K", default=None, native=False)
    shared_gate: Stack | None = operand(BLOCKS, "S K", default=None, native=False)
    shared_down: Stack | None = operand(BLOCKS, "K S", default=None, native=False)
    addend: jax.Array | None = operand(FLOATS, "*T K", default=None, activation=True)
    # Only `fuse` sets these, for a kernel to give `residual + factor * y`.
    residual: jax.Array | None = operand(FLOATS, "*T K", default=None, activation=True)
    factor: float = 1.0

    y = Result(FLOATS, "*T K")
    hidden = Result(FLOATS, "*T used F", dtype="hidden_dtype", scratch=True)
    outputs = Result(FLOATS, "*T used K", dtype="outputs_dtype", scratch=True)

    independent = "T"
    summed = "experts F S"
    unrelated = ({"S", "experts"}, {"S", "F"})
    batch = ("T", "T experts")

    @property
    def hidden_dtype(self) -> Any:
        return jnp.dtype(jnp.bfloat16) if self.tensor_cores else FLOAT32  # They would round it.

    @property
    def outputs_dtype(self) -> Any:
        return self.hidden_dtype if self.dtype == jnp.bfloat16 else FLOAT32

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
            y = split.sum(wide._routed().alone(), "experts", "F")
            y += split.sum(wide.narrowed()._shared(), "S")
        return y.astype(self.dtype)

    def local(self) -> jax.Array:
        call = self if self.shared_up is None else self._routed().replace(addend=self._shared())
        return call.folded().bind().reshape(self.x.shape)

    def for_kernel(self, target: Target) -> Self | None:
        if self.gate_up is not None and not _halves_are_aligned(self.gate_up):
            return None
        first = self._first()
        return self.by(
            dispatch.routed_method(target, self.ids.shape, first.w, first.gate, self.exact)
        )

    def plain(self) -> jax.Array:
        first = self._first()
        hidden = first.bind()
        if self.gate_up is not None:
            hidden = self.glu(*jnp.split(hidden, 2, axis=2))
        outputs = first.replace(w=self.down, gate=None, x=hidden).bind()
        weights = jnp.where((self.ids >= 0) & (self.ids < self.down.shape[0]), self.weights, 0)
        y = (weights[..., None] * outputs).sum(1)
        return (y if self.addend is None else y + self.addend).astype(self.dtype)

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        return derivatives.push(Moe.plain, [self], [tangents])

    def _first(self) -> MulMatId:
        """The product that reads `x`."""
        w = self.up or self.gate_up
        assert w is not None
        x = self.x.reshape((self.x.shape[0], 1, self.x.shape[1]))
        return MulMatId(
            w=w, gate=self.gate, ids=self.ids, x=x, glu=self.glu, exact=self.exact, dtype=FLOAT32
        )

    def _routed(self) -> Self:
        return self.replace(shared_up=None, shared_gate=None, shared_down=None)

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
        return first.replace(w=self.shared_down, gate=None, x=first.local()).local()


def _halves_are_aligned(merged: Stack) -> bool:
    """Whether the kernels can take the halves as two stacks: on 16 bytes, and on a scale's tile."""
    rows = merged.shape[1] // 2
    tiled = merged.scale is not None and merged.scale.shape[1:] not in ((1, 1), (2 * rows, 1))
    return rows % (128 if tiled else 16) == 0
