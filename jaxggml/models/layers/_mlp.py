"""A gated MLP."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax

import jaxggml as jg
from jaxggml._ops.products.glu import Glu
from jaxggml.models.layers._basic import Linear, Multiply, Norm, project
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


def gated(multiply: Multiply, gate: Linear, up: Linear, x: jax.Array, **unit: Any) -> jax.Array:
    """The GLU of two projections, with the keywords in `unit`, such as `glu`."""
    if gate.adapter is None and up.adapter is None:
        return multiply(up.weight, x, bias=up.bias, gate=gate.weight, gate_bias=gate.bias, **unit)
    # An adapter adds to its product before the GLU, so the product's kernel cannot apply that.
    return activate(project(multiply, gate, x), project(multiply, up, x), **unit)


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
        multiply = functools.partial(jg.mul_mat, precision=step.precision)
        hidden = gated(multiply, self.gate, self.up, self.norm(x, step.dtype), glu=self.glu)
        return self.down(hidden, step)
