"""A gated MLP."""

from __future__ import annotations

from typing import NamedTuple

import jax

import jaxggml as jg
from jaxggml.models.layers._basic import Linear, Norm
from jaxggml.models.layers._source import Source
from jaxggml.models.layers._step import Step


def check_activation(block: Source, glu: str) -> None:
    """The file may name the gate's activation, but only the one that the architecture has."""
    names = ("gelu_pytorch_tanh", "gelu", "geglu") if glu == "geglu" else ("silu",)
    block.expect("hidden_activation", *names)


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
        return cls(
            Norm.read(block, norm),
            Linear.read(block, "ffn_gate", hidden, width, ("hidden",)),
            Linear.read(block, "ffn_up", hidden, width, ("hidden",)),
            Linear.read(block, "ffn_down", width, hidden, (None, "hidden")),
            glu,
        )

    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        hidden = jg.mul_mat(
            self.up.weight,
            self.norm(x, step.dtype),
            bias=self.up.bias,
            gate=self.gate.weight,
            gate_bias=self.gate.bias,
            glu=self.glu,
            precision=step.precision,
        )
        return self.down(hidden, step)
