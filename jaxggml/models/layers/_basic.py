"""Projections and norms."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

import jaxggml as jg
from jaxggml._ops.low_rank import low_rank
from jaxggml.models.layers._source import Adapter, Axis, Source, Weight
from jaxggml.models.layers._step import Step


class Linear(NamedTuple):
    weight: Weight
    bias: jax.Array | None = None
    adapter: Adapter | None = None

    @classmethod
    def read(
        cls,
        source: Source,
        name: str,
        rows: int,
        columns: int,
        split: tuple[Axis, ...] = (),
        adaptable: bool = False,
    ) -> Linear:
        """`name.weight`, with `name.bias` if the file has it.

        Only a layer that applies the adapter, as a call of the `Linear` does, may be `adaptable`.
        """
        return cls(
            source.tensor(f"{name}.weight", rows, columns, split=split),
            source.optional(f"{name}.bias", rows, split=split[:1]),
            source.adapter(name, rows, columns) if adaptable else None,
        )

    def __call__(self, x: jax.Array, step: Step, dtype: DTypeLike = "float32") -> jax.Array:
        return project(self, x, precision=step.precision, preferred_element_type=dtype)

    def heads(self, x: jax.Array, step: Step, size: int) -> jax.Array:
        """The projection as `[B, T, heads, size]`, in the activations' type."""
        return self(x, step, step.dtype).reshape(*x.shape[:-1], -1, size)


def multiply(w: Weight, x: jax.Array, ids: jax.Array | None = None, **keywords: Any) -> jax.Array:
    """`mul_mat`, or with ids, `mul_mat_id`."""
    return jg.mul_mat(w, x, **keywords) if ids is None else jg.mul_mat_id(w, x, ids, **keywords)


def project(linear: Linear, x: jax.Array, **product: Any) -> jax.Array:
    """The product with the weights, plus that with their adapter.

    `product` has any of `ids`, `precision` and `preferred_element_type`.
    """
    y = multiply(linear.weight, x, bias=linear.bias, **product)
    return y if linear.adapter is None else y + low_rank(*linear.adapter, x, **product)


class Norm(NamedTuple):
    """An RMS norm."""

    gain: jax.Array | None
    epsilon: float

    @classmethod
    def read(cls, source: Source, name: str | None, size: int | None = None) -> Norm:
        """Without a name, it has no gain. The size is by default the model's width."""
        epsilon = source.number("attention.layer_norm_rms_epsilon", may_be_zero=True)
        gain = source.floats(f"{name}.weight", size or source.width) if name else None
        return cls(gain, epsilon)

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        return jg.rms_norm(x, self.gain, self.epsilon, preferred_element_type=dtype)
