"""Ministral 3 and Devstral 2: a Llama whose queries grow with their position."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxggml.models._conversion import Conversion
from jaxggml.models._registry import register
from jaxggml.models.layers import (
    Attention,
    Block,
    Decoder,
    Mlp,
    Rope,
    Source,
    Step,
    read_window,
    yarn_gain,
)

_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Temperature(NamedTuple):
    slope: float
    trained: int

    def __call__(self, q: jax.Array, step: Step) -> jax.Array:
        def factors() -> jax.Array:
            return 1 + self.slope * jnp.log1p((step.positions // self.trained).astype(jnp.float32))

        return (q * step.once(repr(self), factors)[..., None, None]).astype(q.dtype)


def layer(block: Source) -> Block:
    weight = block.number("rope.scaling.yarn_log_multiplier", 0.0)
    rope = functools.partial(
        Rope.read, interleaved=True, usual_gain=lambda by: yarn_gain(by) / yarn_gain(by, weight)
    )
    attention = Attention.read(block, window=read_window(block), rope=rope)
    if slope := block.number("attention.temperature_scale", 0.0):
        trained = block.size("rope.scaling.original_context_length", block.size("context_length"))
        attention = attention._replace(change_q=Temperature(slope, trained))
    return Block.read(block, attention, Mlp.read(block))


def build(source: Source) -> Decoder:
    return Decoder.read(source, layer)


def convert(to: Conversion) -> None:
    to.read_decoder(max_position_embeddings=262_144, rms_norm_eps=1e-5, head_dim=128)
    to.read_windows(True)
    rope = to.read_rope(default=_ROPE)
    rope.get("max_position_embeddings")
    to.keys["attention.temperature_scale"] = float(rope["llama_4_scaling_beta"])
    to.keys["rope.scaling.original_context_length"] = rope.integer(
        "original_max_position_embeddings"
    )
    to.interleave_rope()


register(
    "mistral3",
    build,
    {"ministral3": convert, "mistral3": convert},
    layout=Conversion.interleave_rope,
)
