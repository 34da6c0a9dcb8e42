"""Qwen1.5-MoE and Qwen2-MoE: routed experts beside a shared one that has a gate of its own."""

from jaxggml.models._conversion import Conversion
from jaxggml.models._registry import register
from jaxggml.models.layers import Attention, Block, Decoder, Experts, Source, read_window


def experts(block: Source, norm: str = "ffn_norm", normalize: bool = False) -> Experts:
    block.floats("ffn_gate_inp_shexp.weight", block.width)
    shared = block.size("expert_shared_feed_forward_length", 0) or block.size("feed_forward_length")
    return Experts.read(block, norm=norm, normalize=normalize, shared=shared)


def layer(block: Source) -> Block:
    return Block.read(block, Attention.read(block, window=read_window(block)), experts(block))


def build(source: Source) -> Decoder:
    return Decoder.read(source, layer)


def layout(to: Conversion) -> None:
    to.names |= {f"mlp.shared_expert.{p}_proj": f"ffn_{p}_shexp" for p in ("gate", "up", "down")}
    to.names["mlp.shared_expert_gate"] = "ffn_gate_inp_shexp"


def read_experts(to: Conversion) -> None:
    to.read_experts("num_experts")
    to.config.expect("mlp_only_layers", [], None)
    to.keys["expert_feed_forward_length"] = to.config.integer("moe_intermediate_size")
    to.keys["expert_shared_feed_forward_length"] = to.config.integer(
        "shared_expert_intermediate_size"
    )
    layout(to)


def convert(to: Conversion) -> None:
    to.read_decoder(max_position_embeddings=32_768, num_experts_per_tok=4, sliding_window=4096)
    if to.config.get("qkv_bias", True):
        to.biases |= {"attn_q", "attn_k", "attn_v"}
    read_experts(to)
    to.config.expect("decoder_sparse_step", 1)
    to.keys["expert_weights_norm"] = bool(to.config.get("norm_topk_prob"))
    to.config.expect("use_sliding_window", False, None)
    to.read_windows(False)
    to.read_rope()


register("qwen2moe", build, {"qwen2_moe": convert}, layout=layout)
