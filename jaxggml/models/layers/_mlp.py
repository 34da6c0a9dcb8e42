"""A gated MLP."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxggml._ops.low_rank import low_rank
from jaxggml._ops.products.glu import Glu
from jaxggml.models.layers._basic import Linear, Norm, multiply, project
from jaxggml.models.layers._source import Source
from jaxggml.models.layers._step import Step


def check_activation(block: Source, glu: str) -> None:
    """The file may name the gate's activation, but only the one that the architecture has."""
    names = ("gelu_pytorch_tanh", "gelu", "geglu") if glu == "geglu" else ("silu",)
    block.expect("hidden_activation", *names)


def activate(
    gate: jax.Array,
    up: jax.Array,
    glu: str,
    glu_alpha: float | None = None,
    glu_limit: float | None = None,
) -> jax.Array:
    """The GLU that a product with these keywords ends in."""
    return Glu.parse("the MLP", glu, alpha=glu_alpha, limit=glu_limit)(gate, up)


def gated(
    gate: Linear, up: Linear, x: jax.Array, unit: Mapping[str, Any], **product: Any
) -> jax.Array:
    """The GLU of two projections. `unit` has keywords such as `glu`; `product` is `project`'s."""
    # An adapter adds to its product before the GLU, where the product's kernel takes only a bias.
    if x.size == x.shape[-1] and "ids" not in product:
        gate, up = (_with_adapter_as_bias(linear, x, product) for linear in (gate, up))
    if gate.adapter is not None or up.adapter is not None:
        return activate(project(gate, x, **product), project(up, x, **product), **unit)
    gating = {"gate": gate.weight, "gate_bias": gate.bias, **unit}
    return multiply(up.weight, x, bias=up.bias, **gating, **product)


def _with_adapter_as_bias(linear: Linear, token: jax.Array, product: Mapping[str, Any]) -> Linear:
    if linear.adapter is None:
        return linear
    term = low_rank(*linear.adapter, token, **product, preferred_element_type=jnp.float32).ravel()
    return Linear(linear.weight, term if linear.bias is None else linear.bias + term)


class Mlp(NamedTuple):
    """Takes the residual stream, and gives what to add to it."""

    norm: Norm
    gate: Linear
    up: Linear
    down: Linear
    glu: str = "swiglu"

    @classmethod
    def read(cls, block: Source, *, norm: str = "ffn_norm", glu: str = "swiglu") -> Mlp:
        check_activation(block, glu)
        hidden, width = block.size("feed_forward_length"), block.width
        linear = functools.partial(Linear.read, block, adaptable=True)
        return cls(
            Norm.read(block, norm),
            linear("ffn_gate", hidden, width, ("hidden",)),
            linear("ffn_up", hidden, width, ("hidden",)),
            linear("ffn_down", width, hidden, (None, "hidden")),
            glu,
        )

    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        normed = self.norm(x, step.dtype)
        hidden = gated(self.gate, self.up, normed, {"glu": self.glu}, precision=step.precision)
        return self.down(hidden, step)
