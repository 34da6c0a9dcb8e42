"""GLM-4.5 to GLM-4.7: DeepSeek-V3's experts, with ordinary attention and RoPE over half a head."""

from jaxggml.models._architectures import deepseek2
from jaxggml.models._conversion import Conversion
from jaxggml.models._registry import register
from jaxggml.models.layers import Attention, Block, Decoder, Source, read_window


def layer(block: Source) -> Block:
    head_norms = block.whole().has("blk.0.attn_q_norm.weight")
    attention = Attention.read(block, window=read_window(block), head_norms=head_norms)
    return Block.read(block, attention, deepseek2.ffn(block, "sigmoid", "post_attention_norm"))


def build(source: Source) -> Decoder:
    return Decoder.read(source, layer)


def convert(to: Conversion) -> None:
    to.read_decoder(
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        first_k_dense_replace=1,
        routed_scaling_factor=1.0,
        norm_topk_prob=True,
        num_experts_per_tok=8,
        n_group=1,
        topk_group=1,
    )
    to.read_biases(("attn_q", "attn_k", "attn_v"))
    deepseek2.read_experts(to, sigmoid=True)
    to.read_rope(partial=0.5)
    to.names["post_attention_layernorm"] = "post_attention_norm"
    to.expected["blk.0.attn_q_norm.weight"] = bool(to.config.get("use_qk_norm"))


register("glm4moe", build, {"glm4_moe": convert}, layout=deepseek2.experts_layout)
