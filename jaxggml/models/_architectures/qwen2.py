"""Qwen2 and Qwen2.5, whose Q, K and V have biases."""

from jaxggml.models._conversion import Conversion
from jaxggml.models._registry import register, usual_layout
from jaxggml.models.layers import Attention, Block, Decoder, Mlp, Source, read_window


def layer(block: Source) -> Block:
    return Block.read(block, Attention.read(block, window=read_window(block)), Mlp.read(block))


def build(source: Source) -> Decoder:
    return Decoder.read(source, layer)


def read_late_windows(to: Conversion) -> None:
    to.config.defaults(sliding_window=4096)
    first = to.config.integer("max_window_layers", 28)
    to.read_windows(bool(to.config.get("use_sliding_window")), first, follows_types=True)


def convert(to: Conversion) -> None:
    to.read_decoder(max_position_embeddings=32_768)
    to.biases |= {"attn_q", "attn_k", "attn_v"}
    read_late_windows(to)
    to.read_rope()


register("qwen2", build, {"qwen2": convert}, layout=usual_layout)
