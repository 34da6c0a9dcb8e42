"""Llama, Mistral and Mixtral. RoPE pairs neighbouring columns."""

import functools

from jaxggml.models._conversion import Conversion
from jaxggml.models._registry import register
from jaxggml.models.layers import Attention, Block, Decoder, Experts, Mlp, Rope, Source, read_window


def layer(block: Source) -> Block:
    rope = functools.partial(Rope.read, interleaved=True)
    attention = Attention.read(block, window=read_window(block), rope=rope)
    ffn = Experts.read(block) if block.size("expert_count", 0) else Mlp.read(block)
    return Block.read(block, attention, ffn)


def build(source: Source) -> Decoder:
    return Decoder.read(source, layer)


def from_llama(to: Conversion) -> None:
    to.read_decoder(max_position_embeddings=2048)
    to.read_biases(mlp=True)
    to.read_rope()
    to.interleave_rope()


def from_mistral(to: Conversion) -> None:
    to.read_decoder(max_position_embeddings=131_072, sliding_window=4096)
    to.read_windows(True, follows_types=True)
    to.read_rope()
    to.interleave_rope()


def from_mixtral(to: Conversion) -> None:
    to.read_decoder(max_position_embeddings=131_072, rms_norm_eps=1e-5, num_experts_per_tok=2)
    to.read_experts()
    to.read_windows(True)
    to.read_rope(1e6)
    to.interleave_rope()


register(
    "llama",
    build,
    {"llama": from_llama, "mistral": from_mistral, "mixtral": from_mixtral},
    layout=Conversion.interleave_rope,
)
