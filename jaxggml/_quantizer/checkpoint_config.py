"""GGUF's metadata for the settings in a Hugging Face checkpoint's config.json."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Json = Mapping[str, Any]

_ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "granitemoeshared": "granitemoe",
    "gpt_oss": "gpt-oss",
}
_REQUIRED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OPTIONAL = {
    "num_key_value_heads": ["attention.head_count_kv"],
    "head_dim": ["attention.key_length", "attention.value_length", "rope.dimension_count"],
    "num_experts": ["expert_count"],
    "num_local_experts": ["expert_count"],
    "num_experts_per_tok": ["expert_used_count"],
    "moe_intermediate_size": ["expert_feed_forward_length"],
    "shared_intermediate_size": ["expert_shared_feed_forward_length"],
    "attention_multiplier": ["attention.scale"],
    "embedding_multiplier": ["embedding_scale"],
    "residual_multiplier": ["residual_scale"],
    "logits_scaling": ["logit_scale"],
}
_YARN = {
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
# Settings that GGUF has no key for, with the values that its readers assume.
_ASSUMED = {
    "hidden_act": "silu",
    "norm_topk_prob": True,
    "partial_rotary_factor": 1,
    "use_sliding_window": False,
}


def model_metadata(settings: Json) -> dict[str, Any]:
    _check_supported(settings)
    architecture = _ARCHITECTURES[settings["model_type"]]
    values = {key: settings[name] for key, name in _REQUIRED.items()}
    for name, keys in _OPTIONAL.items():
        values |= dict.fromkeys(keys if settings.get(name) else (), settings.get(name))
    if architecture == "gpt-oss":
        values["attention.sliding_window"] = settings["sliding_window"]
        values["expert_feed_forward_length"] = settings["intermediate_size"]
    values |= _rope_metadata(_rope(settings))
    prefixed = {f"{architecture}.{key}": value for key, value in values.items()}
    return {"general.architecture": architecture, **prefixed}


def rope_divisors(settings: Json, head_size: int) -> NDArray[np.float32] | None:
    """Llama 3 slows down the pairs that turned only a few times within the trained length."""
    rope = _rope(settings)
    if rope["rope_type"] != "llama3":
        return None
    frequencies = rope["rope_theta"] ** (-np.arange(0, head_size, 2) / head_size)
    turns = frequencies * rope["original_max_position_embeddings"] / math.tau
    ramp = [rope["low_freq_factor"], rope["high_freq_factor"]]
    return np.asarray(1 / np.interp(turns, ramp, [1 / rope["factor"], 1]), np.float32)


def _check_supported(settings: Json) -> None:
    if (kind := settings["model_type"]) not in _ARCHITECTURES:
        supported = ", ".join(_ARCHITECTURES)
        raise ValueError(f"unsupported model_type {kind!r}: supported are {supported}")
    method = (settings.get("quantization_config") or {}).get("quant_method")
    if method is not None and (kind, method) != ("gpt_oss", "mxfp4"):
        raise ValueError(f"the checkpoint is quantized with {method}; start from its floats")
    for name, assumed in _ASSUMED.items():
        if settings.get(name, assumed) != assumed:
            raise ValueError(f"unsupported setting: {name} is {settings[name]!r}, not {assumed!r}")


def _rope(settings: Json) -> dict[str, Any]:
    given = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    defaults = {"rope_theta": settings.get("rope_theta", 10000), "rope_type": "default"}
    return {**defaults, **({"rope_type": given["type"]} if "type" in given else {}), **given}


def _rope_metadata(rope: Json) -> dict[str, Any]:
    values, kind = {"rope.freq_base": rope["rope_theta"]}, rope["rope_type"]
    if kind in ("linear", "yarn"):
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
        values |= {key: rope[name] for name, key in _YARN.items() if rope.get(name)}
        if gain := rope.get("attention_factor"):  # It replaces YaRN's own, which readers apply.
            values["rope.scaling.attn_factor"] = gain / (1 + 0.1 * math.log(rope["factor"]))
    elif kind not in ("default", "llama3"):
        raise ValueError(f"unsupported RoPE scaling {kind!r}: supported are linear, yarn, llama3")
    return values
