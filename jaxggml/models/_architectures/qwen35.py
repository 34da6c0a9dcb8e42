"""Qwen3.5, dense or with experts. Most layers are a gated delta net, and attention has a gate."""

import functools
from collections.abc import Callable

import numpy as np

from jaxggml.models._architectures import qwen2moe
from jaxggml.models._conversion import Conversion, Stored
from jaxggml.models._registry import register
from jaxggml.models.layers import Attention, Block, Decoder, DeltaNet, Experts, Mlp, Source

_RECURRENT, _FFN_NORM = "attention.recurrent_layers", "post_attention_norm"


def mixer(block: Source) -> DeltaNet | Attention:
    is_recurrent = bool(((block.index or 0) + 1) % block.size("full_attention_interval", 4))
    if np.ndim(stated := block.get(_RECURRENT, is_recurrent)):
        stated = block.of_layer(_RECURRENT)
    return DeltaNet.read(block) if stated else Attention.read(block, head_norms=True, gated=True)


def build(source: Source, ffn: Callable[[Source], Mlp | Experts]) -> Decoder:
    source.get("rope.dimension_sections", ())  # In text, every section has the same position.
    return Decoder.read(source, lambda block: Block.read(block, mixer(block), ffn(block)))


def dense(source: Source) -> Decoder:
    return build(source, functools.partial(Mlp.read, norm=_FFN_NORM))


def with_experts(source: Source) -> Decoder:
    return build(source, functools.partial(qwen2moe.experts, norm=_FFN_NORM, normalize=True))


def _tile_value_heads(to: Conversion, key_heads: int, heads: int, size: int) -> None:
    """GGUF has each key head's first value head, then each one's second, and so on."""

    def tiled(tensor: Stored, each: int, axis: int = 0) -> Stored:
        # The value heads end the axis. In `attn_qkv` and the convolution, Q and K come before them.
        first = tensor.shape[axis] - heads * each
        order = np.arange(heads * each).reshape(key_heads, -1, each).swapaxes(0, 1).ravel()
        return tensor.changed(lambda x: x.take(np.r_[:first, first + order], axis))

    to.changes |= {
        r"attn_(qkv|gate)\.weight": lambda tensor: tiled(tensor, size),
        r"ssm_(alpha|beta)\.weight|ssm_dt\.bias": lambda tensor: tiled(tensor, 1),
        r"ssm_a": lambda tensor: tiled(tensor, 1).computed(lambda x: -np.exp(x)),
        r"ssm_out\.weight": lambda tensor: tiled(tensor, size, axis=1),
        r"ssm_conv1d\.weight": lambda tensor: tiled(tensor, size).changed(
            lambda x: x[:, 0], tensor.shape[::2]
        ),
    }


def layout(to: Conversion) -> None:
    own = {"in_proj_qkv": "attn_qkv", "in_proj_z": "attn_gate", "in_proj_a": "ssm_alpha"}
    own |= {"in_proj_b": "ssm_beta", "conv1d": "ssm_conv1d", "norm": "ssm_norm"}
    own |= {"out_proj": "ssm_out", "A_log": "ssm_a", "dt_bias": "ssm_dt.bias"}
    to.names |= {f"linear_attn.{theirs}": ours for theirs, ours in own.items()}
    heads = to.keys["ssm.time_step_rank"]
    _tile_value_heads(
        to, to.keys["ssm.group_count"], heads, to.keys["ssm.inner_size"] // max(heads, 1)
    )


def experts_layout(to: Conversion) -> None:
    layout(to)
    qwen2moe.layout(to)


def from_dense(to: Conversion) -> None:
    config = to.config
    to.read_decoder(max_position_embeddings=32_768, head_dim=256)
    to.read_biases()
    key_heads, heads, size = map(
        config.integer, ("linear_num_key_heads", "linear_num_value_heads", "linear_value_head_dim")
    )
    if not key_heads or heads % key_heads:
        config.refuse("linear_num_key_heads", "which does not divide linear_num_value_heads")
    interval = config.positive("full_attention_interval", 4)
    usual = [(i + 1) % interval > 0 for i in to.layers]
    to.keys |= {
        _RECURRENT: to.read_layer_types("linear_attention", usual),
        "ssm.conv_kernel": config.integer("linear_conv_kernel_dim"),
        "ssm.state_size": config.integer("linear_key_head_dim"),
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * size,
    }
    rope = to.read_rope(partial=0.25)
    rope.get("mrope_interleaved")
    to.keys["rope.dimension_sections"] = [*rope.get("mrope_section", [11, 11, 10]), 0][:4]
    to.names["post_attention_layernorm"] = _FFN_NORM
    # The checkpoint has these gains less 1.
    to.changes[r"(?!ssm_).*norm\.weight"] = lambda gain: gain.computed(lambda x: x + 1)
    layout(to)
    config.expect("attn_output_gate", True)
    to.ignored.append(r"mtp\..*")  # The block that predicts further tokens.
    to.harmless.append("mtp_.* | mamba_ssm_dtype")


def from_experts(to: Conversion) -> None:
    shared = to.config.integer("shared_expert_intermediate_size")
    to.config.defaults(intermediate_size=shared, num_experts_per_tok=8)
    from_dense(to)
    qwen2moe.read_experts(to)


register("qwen35", dense, dict.fromkeys(("qwen3_5", "qwen3_5_text"), from_dense), layout=layout)
register(
    "qwen35moe",
    with_experts,
    dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), from_experts),
    layout=experts_layout,
)
