"""DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash: latent attention, and experts in most layers."""

import functools

from jaxggml.models._conversion import Conversion, Stored
from jaxggml.models._registry import register
from jaxggml.models.layers import (
    Block,
    Decoder,
    Experts,
    LatentAttention,
    Mlp,
    Rope,
    Source,
    yarn_gain,
)

_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"  # A tenth of `mscale_all_dim`.
_GLM_LAYERS, _GLM_VOCABULARY = (47, 48), 154_880


def ffn(block: Source, scoring: str, norm: str = "ffn_norm") -> Mlp | Experts:
    if (block.index or 0) < block.size("leading_dense_block_count", 0):
        block.size("expert_count", 0)  # A file may have it though all its layers are dense.
        return Mlp.read(block, norm=norm)
    shared = block.size("expert_shared_count", 0) * block.size("expert_feed_forward_length")
    return Experts.read(block, norm=norm, scoring=scoring, normalize=False, shared=shared)


def layer(block: Source) -> Block:
    # With this, YaRN's gain applies to the whole head, through the scale, and not just to RoPE.
    weight = 10 * block.number(_LOG_MULTIPLIER, 0.0)
    usual_gain = functools.partial(yarn_gain, weight=0 if weight else 1)
    rope = functools.partial(Rope.read, interleaved=True, usual_gain=usual_gain)
    attention = LatentAttention.read(block, rope)
    scale = attention.scale * yarn_gain(attention.rope.stretch, weight) ** 2
    # GLM-4.7-Flash's files do not name their scoring.
    is_glm = block.layers in _GLM_LAYERS and block.vocabulary == _GLM_VOCABULARY
    scoring = "sigmoid" if is_glm else "softmax"
    return Block.read(block, attention._replace(scale=scale), ffn(block, scoring))


def build(source: Source) -> Decoder:
    return Decoder.read(source, layer)


def experts_layout(to: Conversion) -> None:
    to.names |= {f"mlp.shared_experts.{p}_proj": f"ffn_{p}_shexp" for p in ("gate", "up", "down")}


def read_experts(to: Conversion, sigmoid: bool) -> None:
    config = to.config
    to.read_experts("n_routed_experts")
    config.expect("scoring_func", "sigmoid" if sigmoid else "softmax")
    config.expect("moe_layer_freq", 1)
    to.keys |= {
        "leading_dense_block_count": config.integer("first_k_dense_replace"),
        "expert_feed_forward_length": config.integer("moe_intermediate_size"),
        "expert_shared_count": config.integer("n_shared_experts"),
        "expert_weights_scale": float(config.positive("routed_scaling_factor")),
        "expert_weights_norm": bool(config["norm_topk_prob"]),
        "expert_gating_func": 2 if sigmoid else 1,
    }
    if sigmoid or config.get("topk_method") == "group_limited_greedy":
        to.keys["expert_group_count"] = config.integer("n_group")
        to.keys["expert_group_used_count"] = config.integer("topk_group")
    experts_layout(to)
    if sigmoid:
        to.names["mlp.gate.e_score_correction_bias"] = "exp_probs_b.bias"
        sparse = to.layers[to.keys["leading_dense_block_count"] :]
        to.expected |= {f"blk.{i}.exp_probs_b.bias": True for i in sparse}
    # The blocks that predict further tokens, which transformers leaves out too.
    predicting = config.integer("num_nextn_predict_layers", config.integer("num_mtp_layers", 1))
    to.ignored += [rf"layers\.{len(to.layers) + i}\..*" for i in range(min(predicting, 64))]
    to.harmless += ["aux_loss_alpha | seq_aux | ep_size | topk_method | n_group | topk_group"]


def _by_head(both: Stored, heads: int, plain: int) -> dict[str, Stored]:
    rows, rank = both.shape
    if rows % heads or rows // heads <= plain:
        raise ValueError(f"kv_b_proj has shape {both.shape}, which is not that of {heads} heads")
    both = both.changed(lambda x: x.reshape(heads, -1, rank))
    return {
        "attn_k_b.weight": both.changed(lambda x: x[:, :plain].mT, (heads, rank, plain)),
        "attn_v_b.weight": both.changed(
            lambda x: x[:, plain:], (heads, rows // heads - plain, rank)
        ),
    }


def layout(to: Conversion) -> None:
    experts_layout(to)
    to.names |= {f"self_attn.{name}_proj": f"attn_{name}" for name in ("q_a", "q_b", "kv_b")}
    to.names |= {f"self_attn.{name}_layernorm": f"attn_{name}_norm" for name in ("q_a", "kv_a")}
    to.names["self_attn.kv_a_proj_with_mqa"] = "attn_kv_a_mqa"
    keys = to.keys
    if "attention.key_length_mla" in keys:  # Old files keep the matrix whole.
        turning = keys["attention.key_length"] - keys["attention.kv_lora_rank"]
        heads, plain = keys["attention.head_count"], keys["attention.key_length_mla"] - turning
        to.changes[r"attn_kv_b\.weight"] = functools.partial(_by_head, heads=heads, plain=plain)


def _read_attention(to: Conversion) -> None:
    config, heads = to.config, to.keys["attention.head_count"]
    config.expect("num_key_value_heads", heads, None)
    config.expect("rope_interleave", True)
    rank, plain, turning, values = map(
        config.integer, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    )
    to.keys |= {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config.integer("q_lora_rank", 0),
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + turning,
        "attention.value_length": rank,
        "attention.key_length_mla": plain + turning,
        "attention.value_length_mla": values,
    }
    parameters = to.rope_parameters()
    is_scaled = parameters.get("rope_type", parameters.get("type", "default")) != "default"
    weight = is_scaled and parameters.get("mscale_all_dim")
    usual_gain = functools.partial(yarn_gain, weight=0 if weight else 1)
    to.read_rope(columns=turning, parameters=parameters, usual_gain=usual_gain)
    if weight:
        to.keys[_LOG_MULTIPLIER] = parameters.positive("mscale_all_dim") / 10
    to.read_biases(("attn_q_a", "attn_kv_a_mqa", "attn_output"))
    layout(to)
    # DeepSeek's checkpoints bring the definition that transformers has since taken in.
    to.harmless += ["auto_map | qk_head_dim"]


def from_v2(to: Conversion) -> None:
    to.read_decoder(
        max_position_embeddings=2048,
        first_k_dense_replace=0,
        q_lora_rank=1536,
        routed_scaling_factor=1.0,
        norm_topk_prob=False,
    )
    to.config.expect("topk_method", "greedy", "group_limited_greedy")
    to.config.expect("norm_topk_prob", False, None)
    to.config.expect("mlp_bias", False, None)
    _read_attention(to)
    read_experts(to, sigmoid=False)


def from_v3(to: Conversion) -> None:
    to.read_decoder(
        max_position_embeddings=4096,
        num_key_value_heads=128,
        first_k_dense_replace=3,
        q_lora_rank=1536,
        routed_scaling_factor=2.5,
        norm_topk_prob=True,
        num_experts_per_tok=8,
        n_group=8,
        topk_group=4,
    )
    _read_attention(to)
    read_experts(to, sigmoid=True)


def from_glm(to: Conversion) -> None:
    to.read_decoder(
        max_position_embeddings=202_752,
        num_key_value_heads=20,
        rms_norm_eps=1e-5,
        q_lora_rank=768,
        routed_scaling_factor=1.8,
        norm_topk_prob=True,
        num_experts_per_tok=4,
        n_group=1,
        topk_group=1,
    )
    kinds = to.config.get("mlp_layer_types") or ["dense"] + ["sparse"] * (len(to.layers) - 1)
    dense = kinds.count("dense")
    if kinds != ["dense"] * dense + ["sparse"] * (len(to.layers) - dense):
        to.config.refuse("mlp_layer_types", "not dense layers and then sparse ones")
    if to.config.get("first_k_dense_replace", dense) != dense:
        to.config.refuse("first_k_dense_replace", "which contradicts mlp_layer_types")
    to.config.defaults(first_k_dense_replace=dense)
    _read_attention(to)
    read_experts(to, sigmoid=True)


register(
    "deepseek2",
    build,
    {"deepseek_v2": from_v2, "deepseek_v3": from_v3, "glm4_moe_lite": from_glm},
    layout=layout,
)
