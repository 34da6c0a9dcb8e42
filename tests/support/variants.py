"""Tiny checkpoints of the architectures that are checked against transformers' stored logits.

make_variants_fixture.py has transformers list each one's tensors, and compute those logits.
"""

import functools
import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tiny_llama import byte_level_vocabulary

from jaxggml import save_gguf
from jaxggml._quantizer.checkpoint import read_checkpoint

FIXTURE = Path(__file__).parent.parent / "data" / "variants.npz"
# Longer than the ring of a windowed layer. Each character is a token.
TEXT = "".join(f"Day {day}: {day**3} rolls. " for day in range(20))[:340]
TOKENS = np.frombuffer(TEXT.encode(), np.uint8).astype(np.int32)
COLUMNS = [0, 77, 150, 255]  # Of the logits, those that are stored.

_SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    **{f"{name}_token_id": None for name in ("bos", "eos", "pad")},
}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
_QWEN35 = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1]},
}
_QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention"] * 2 + ["full_attention"],
    "sliding_window": 20,
    "head_dim": 32,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 900.0,
        },
    },
}
_DEEPSEEK_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
_DEEPSEEK = _DEEPSEEK_EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
    "rms_norm_eps": 1e-6,
}
_SIGMOID = {"scoring_func": "sigmoid", "norm_topk_prob": True, "num_nextn_predict_layers": 0}
_GROUPS = {"n_group": 4, "topk_group": 2}
VARIANTS = {
    "qwen35": _QWEN35 | {"model_type": "qwen3_5_text"},
    "qwen35moe": _QWEN35 | _QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 20,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        },
    },
    "gemma4": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4-experts": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64},
    "gemma4-e": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 256,
    },
    "deepseek-v2": _DEEPSEEK
    | _GROUPS
    | {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"},
    "deepseek-v2-lite": _DEEPSEEK
    | {
        "model_type": "deepseek_v2",
        "q_lora_rank": None,
        "rope_parameters": _YARN | {"rope_theta": 900.0, "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek-v3": _DEEPSEEK
    | _GROUPS
    | _SIGMOID
    | {
        "model_type": "deepseek_v3",
        "rope_parameters": _YARN | {"rope_theta": 900.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "glm-flash": _DEEPSEEK | _SIGMOID | {"model_type": "glm4_moe_lite"},
    "glm4moe": _DEEPSEEK_EXPERTS
    | _SIGMOID
    | {"model_type": "glm4_moe", "head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "olmoe": {
        "model_type": "olmoe",
        "num_key_value_heads": 4,
        "num_experts": 6,
        "num_experts_per_tok": 2,
    },
    "qwen2moe": _QWEN_EXPERTS | {"model_type": "qwen2_moe"},
    "mistral3": {
        "model_type": "ministral3",
        "head_dim": 32,
        "rope_parameters": _YARN
        | {"rope_theta": 900.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
}
VARIANTS = {name: _SIZES | settings for name, settings in VARIANTS.items()}
# Between them: recurrent states, experts, windows, shared keys and latent attention.
KINDS = ["qwen35moe", "gemma4-e", "deepseek-v3"]


@functools.cache
def _stored():
    with np.load(FIXTURE) as fixture:
        return dict(fixture)


def expected_logits(variant):
    """transformers', `[len(TOKENS), len(COLUMNS)]`."""
    return _stored()[f"{variant} logits"]


def random_tensor(name, shape):
    """No gain is left at 1, and no bias at 0. RandomState's numbers never change."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if name.endswith("A_log"):
        return np.float32(values - 2)
    return np.float32(0.15 * values + ("norm" in name or "scal" in name))


def write_tokenizer(folder):
    tokens = byte_level_vocabulary(extra={})["tokenizer.ggml.tokens"][:256]
    model = {"vocab": {token: i for i, token in enumerate(tokens)}, "merges": []}
    document = {"model": model, "pre_tokenizer": {"type": "ByteLevel"}}
    (folder / "tokenizer.json").write_text(json.dumps(document))


def write_checkpoint(folder, variant, shapes=None, rename=lambda name: name):
    shapes = shapes or json.loads(_stored()[f"{variant} shapes"].item())
    tensors = {rename(name): random_tensor(name, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(VARIANTS[variant]))
    write_tokenizer(folder)


def converted(folder):
    """The checkpoint's tensors and metadata, as a GGUF file has them."""
    metadata, tensors = read_checkpoint(folder)
    return {n: np.stack([*t.matrices()]).reshape(t.shape) for n, t in tensors.items()}, metadata


def write_gguf(folder, variant, change=lambda tensors, metadata: None):
    write_checkpoint(folder, variant)
    change(*(file := converted(folder)))
    save_gguf(path := folder / "model.gguf", *file)
    return path


def _merge(tensors, merged, *parts):
    for name in [name for name in tensors if name.endswith(f".{parts[-1]}.weight")]:
        own = [tensors.pop(name.replace(parts[-1], part)) for part in parts]
        tensors[name.replace(parts[-1], merged)] = np.concatenate(own, -2)


def merge_matrices(tensors, metadata):
    _merge(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    _merge(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    _merge(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
    _merge(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")


def add_a_prediction_block(tensors, metadata):
    prefix = metadata["general.architecture"] + "."
    count, width = metadata[prefix + "block_count"], metadata[prefix + "embedding_length"]
    last = {n: w for n, w in tensors.items() if n.startswith(f"blk.{count - 1}.")}
    tensors |= {n.replace(f"blk.{count - 1}.", f"blk.{count}."): 2 * w for n, w in last.items()}
    shapes = {"eh_proj": (width, 2 * width), "enorm": width, "hnorm": width}
    tensors |= {f"blk.{count}.nextn.{n}.weight": np.ones(s, np.float32) for n, s in shapes.items()}
    metadata |= {prefix + "block_count": count + 1, prefix + "nextn_predict_layers": 1}
    if (key := prefix + "attention.recurrent_layers") in metadata:
        metadata[key] = [*map(bool, metadata[key]), False]


def keep_kv_b_whole(tensors, metadata):
    for name in [name for name in tensors if "attn_k_b" in name]:
        both = np.concatenate([tensors.pop(name).mT, tensors.pop(name.replace("k_b", "v_b"))], 1)
        tensors[name.replace("k_b", "kv_b")] = both.reshape(-1, both.shape[-1])
    key = "deepseek2.attention.{}".format
    metadata |= {key(n): metadata.pop(key(f"{n}_mla")) for n in ("key_length", "value_length")}
    metadata[key("head_count_kv")] = metadata[key("head_count")]


# Other ways that files hold the same models.
LAYOUTS = [
    ("qwen35", merge_matrices),
    ("gemma4-experts", merge_matrices),
    ("qwen35", add_a_prediction_block),
    ("glm-flash", add_a_prediction_block),
    ("deepseek-v2-lite", keep_kv_b_whole),
]
