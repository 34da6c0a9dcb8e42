"""GGUF's metadata for the settings in a Hugging Face checkpoint's config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from jaxggml._quantizer.checkpoint.document import Document
from jaxggml._quantizer.checkpoint.rope import GPT_OSS_ROPE, read_rope

HARMLESS = r"""
    # Where the checkpoint came from, and notes for particular runtimes.
    _.* | .*_version | (transformers\.js|unsloth|neuron|onnx).* | architectures | model_name
    | (name_or_path|base_model.*|license|library_name|is_llama_config|tokenizer_class)
    | (torch_)?dtype | use_bfloat16 | torchscript | .*_implementation | (use_)?flash_att.*
    | chunk_size_feed_forward | pretraining_tp | task_specific_params | max_seq(uence)?_len(gth)?
    | (model_max|seq|initial_context)_length | use_cache | return_dict | output_.*
    | (?!forced_).*_token_id
    # For training, and for classifiers, whose tensors are refused.
    | .*(dropout|_pdrop) | init(ializer)?_.* | router_(aux_loss_coef|z_loss_coef|jitter_noise)
    | gradient_checkpointing | finetuning_task | id2label | label2id | num_labels | problem_type
    # Settings of other model types, and copies, which this type's definition does not read.
    | attention_bias | mlp_bias | use_sliding_window | max_window_layers | experts_per_token
    | num_experts_per_tok | num_local_experts | rope_theta
    # Old checkpoints have settings for generating here; these are the caller's business.
    | do_sample | max_length | num_return_sequences | length_penalty | early_stopping
"""

_WHOLE_NUMBERS = (
    *("hidden_size", "head_dim", "num_attention_heads", "num_key_value_heads", "num_hidden_layers"),
    *("intermediate_size", "moe_intermediate_size", "shared_intermediate_size"),
    *("num_experts", "num_local_experts", "num_experts_per_tok"),
    *("max_position_embeddings", "sliding_window", "max_window_layers"),
)
_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
_MLP = ("ffn_gate", "ffn_up", "ffn_down")
_GRANITE_SCALES = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


@dataclasses.dataclass(frozen=True)
class _Type:
    """What transformers' class for a `model_type` reads, with the defaults that no shape checks."""

    architecture: str
    context: int
    epsilon: float = 1e-6
    rope_theta: float = 10_000
    rope: Mapping[str, Any] | None = None
    head_size: int | None = None
    experts_used: int = 0
    # "all": every layer slides if there is a window. "asked": only with `use_sliding_window`.
    # "late": that, from `max_window_layers` on. "alternate": every other layer.
    windows: Literal["none", "all", "asked", "late", "alternate"] = "none"
    window: int | None = 4096
    switches: Mapping[str, bool] = dataclasses.field(default_factory=dict)  # Of biases.
    biases: tuple[str, ...] = ()  # Those that it always has.


_ATTENTION_BIAS = {"attention_bias": False}
_BOTH_BIASES = {"attention_bias": False, "mlp_bias": False}
_GRANITE_MOE = _Type("granitemoe", 2048, experts_used=2, switches=_ATTENTION_BIAS)
_TYPES = {
    "llama": _Type("llama", 2048, switches=_BOTH_BIASES),
    "mistral": _Type("llama", 131_072, windows="all"),
    "mixtral": _Type("llama", 131_072, 1e-5, 1e6, experts_used=2, windows="all", window=None),
    "qwen2": _Type("qwen2", 32_768, windows="late", biases=_ATTENTION[:3]),
    "qwen3": _Type("qwen3", 32_768, head_size=128, windows="late", switches=_ATTENTION_BIAS),
    "qwen3_moe": _Type(
        "qwen3moe", 32_768, experts_used=8, windows="asked", switches=_ATTENTION_BIAS
    ),
    "granite": _Type("granite", 2048, switches=_BOTH_BIASES),
    "granitemoe": _GRANITE_MOE,
    "granitemoeshared": _GRANITE_MOE,
    "gpt_oss": _Type(
        "gpt-oss",
        131_072,
        1e-5,
        150_000,
        GPT_OSS_ROPE,
        head_size=64,
        experts_used=4,
        windows="alternate",
        window=128,
        switches={"attention_bias": True},
        biases=("ffn_gate_inp", *(f"{name}_exps" for name in _MLP)),
    ),
}


@dataclasses.dataclass(frozen=True)
class Model:
    metadata: dict[str, Any]
    biases: frozenset[str]  # Of each layer, by GGUF's names.
    is_tied: bool | None  # Whether the embeddings are the head too; None if config.json is silent.
    rope_divisors: NDArray[np.float32] | None


def read_model(settings: Document) -> Model:
    type_ = _checked_type(settings)
    for key, value in settings.items():
        if key in _WHOLE_NUMBERS and not isinstance(value, int | None):
            settings.refuse(key, "not an integer")
    width, heads = settings["hidden_size"], settings["num_attention_heads"]
    head_size = settings.get("head_dim", type_.head_size) or width // max(heads, 1)
    context = settings.get("max_position_embeddings", type_.context)
    values = {
        "block_count": settings["num_hidden_layers"],
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": settings["intermediate_size"],
        "vocab_size": settings["vocab_size"],
        "attention.head_count": heads,
        "attention.head_count_kv": settings.get("num_key_value_heads") or heads,
        "attention.layer_norm_rms_epsilon": settings.get("rms_norm_eps", type_.epsilon),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "rope.dimension_count": head_size,
    }
    if type_.experts_used:
        values |= _experts(settings, type_)
    if type_.architecture.startswith("granite"):
        values |= {key: settings.positive(name, 1.0) for name, key in _GRANITE_SCALES.items()}
    values |= _windows(settings, type_, values["block_count"], context)
    rope, divisors = read_rope(settings, type_.rope, type_.rope_theta, head_size, context)
    metadata = {f"{type_.architecture}.{key}": value for key, value in (values | rope).items()}

    biases = set(type_.biases)
    for switch, default in type_.switches.items():
        if settings.get(switch, default):
            biases.update(_MLP if switch == "mlp_bias" else _ATTENTION)
    is_tied = bool(settings["tie_word_embeddings"]) if "tie_word_embeddings" in settings else None
    return Model(
        {"general.architecture": type_.architecture, **metadata},
        frozenset(biases),
        is_tied,
        divisors,
    )


def _checked_type(settings: Document) -> _Type:
    if (name := settings["model_type"]) not in _TYPES:
        raise ValueError(f"unsupported model_type {name!r}: supported are {', '.join(_TYPES)}")
    if quantization := settings.get("quantization_config"):
        method = quantization.get("quant_method", "an unnamed method")
        if (name, method) != ("gpt_oss", "mxfp4"):
            raise ValueError(f"the checkpoint is quantized with {method}; start from its floats")
    if settings.get("auto_map"):
        settings.refuse("auto_map", "so the checkpoint brings a definition of its own")
    settings.expect("hidden_act", "silu", "swish")
    settings.expect("is_causal", True)
    settings.expect("position_embedding_type", "rope", None)
    return _TYPES[name]


def _experts(settings: Document, type_: _Type) -> dict[str, Any]:
    counts = {settings[name] for name in ("num_experts", "num_local_experts") if name in settings}
    if len(counts) > 1:
        settings.refuse("num_experts", "which contradicts num_local_experts")
    values = {
        "expert_count": counts.pop() if counts else settings["num_local_experts"],
        "expert_used_count": settings.get("num_experts_per_tok", type_.experts_used),
    }
    match settings["model_type"]:
        case "qwen3_moe":
            settings.expect("decoder_sparse_step", 1)
            settings.expect("mlp_only_layers", [], None)
            values["expert_feed_forward_length"] = settings["moe_intermediate_size"]
            if not settings.get("norm_topk_prob"):
                values["expert_weights_norm"] = False
        case "granitemoeshared" if shared := settings.get("shared_intermediate_size"):
            values["expert_shared_feed_forward_length"] = shared
        case "gpt_oss":
            settings.expect("swiglu_alpha", 1.702)
            settings.expect("swiglu_limit", 7)
            values["expert_feed_forward_length"] = settings["intermediate_size"]
    return values


def _windows(settings: Document, type_: _Type, layers: int, context: int) -> dict[str, Any]:
    window, kinds = settings.get("sliding_window", type_.window), settings.get("layer_types")
    if type_.windows in ("asked", "late") and not settings.get("use_sliding_window"):
        window = None
    if type_.windows == "none":
        # transformers would ignore it in a prompt, and apply it as it generates.
        if "sliding_window" in settings and window and window < context:
            settings.refuse("sliding_window", "but this type of model has none")
        window = None

    first = settings.get("max_window_layers", 28) if type_.windows == "late" else 0
    period = 2 if type_.windows == "alternate" else layers + 1
    # The file is refused for so many layers before their list could fill the memory.
    sliding = [
        bool(window) and i >= first and (i + 1) % period > 0 for i in range(min(layers, 2**17))
    ]
    if kinds is not None:
        if len(kinds) != layers or not {*kinds} <= {"full_attention", "sliding_attention"}:
            settings.refuse("layer_types", "not full or sliding attention for each layer")
        stated = [kind == "sliding_attention" for kind in kinds]
        reads_them = type_.windows in ("late", "alternate") or settings["model_type"] == "mistral"
        if stated != sliding and not (reads_them and window):
            settings.refuse("layer_types", "which contradicts the other settings of the window")
        sliding = stated
    if type_.windows == "alternate" or (window is not None and type_.windows != "none"):
        window = settings.positive("sliding_window", type_.window)
    if not any(sliding) and type_.windows != "alternate":
        return {}
    values: dict[str, Any] = {"attention.sliding_window": window}
    if sliding != [(i + 1) % period > 0 for i in range(len(sliding))]:  # What readers assume.
        values["attention.sliding_window_pattern"] = sliding
    return values
