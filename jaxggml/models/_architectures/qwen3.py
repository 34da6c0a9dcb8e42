"""Qwen3, dense or with experts, which normalizes each head of Q and K."""

from jaxggml.models._architectures.qwen2 import read_late_windows
from jaxggml.models._conversion import Conversion
from jaxggml.models._registry import register, usual_layout
from jaxggml.models.layers import Attention, Block, Decoder, Experts, Mlp, Source, read_window


def attention(block: Source) -> Attention:
    return Attention.read(block, window=read_window(block), head_norms=True)


def dense(source: Source) -> Decoder:
    return Decoder.read(source, lambda block: Block.read(block, attention(block), Mlp.read(block)))


def with_experts(source: Source) -> Decoder:
    return Decoder.read(
        source, lambda block: Block.read(block, attention(block), Experts.read(block))
    )


def from_dense(to: Conversion) -> None:
    to.read_decoder(max_position_embeddings=32_768, head_dim=128)
    to.read_biases()
    read_late_windows(to)
    to.read_rope()


def from_experts(to: Conversion) -> None:
    to.read_decoder(max_position_embeddings=32_768, num_experts_per_tok=8, sliding_window=4096)
    to.read_biases()
    to.read_experts()
    to.config.expect("decoder_sparse_step", 1)
    to.config.expect("mlp_only_layers", [], None)
    to.keys["expert_feed_forward_length"] = to.config.integer("moe_intermediate_size")
    if not to.config.get("norm_topk_prob"):
        to.keys["expert_weights_norm"] = False
    to.read_windows(bool(to.config.get("use_sliding_window")))
    to.read_rope()


register("qwen3", dense, {"qwen3": from_dense}, layout=usual_layout)
register("qwen3moe", with_experts, {"qwen3_moe": from_experts}, layout=usual_layout)
