"""Changes each setting of each supported config in turn: transformers' logits, or a refusal.

It needs the `reference` dependency group.
"""

import dataclasses
import inspect
import json

import jax
import numpy as np
import pytest
from command import invoke
from tiny_llama import CHECKPOINT_SIZES
from variants import VARIANTS, write_tokenizer

from jaxggml import models
from jaxggml._quantizer.checkpoint import read_checkpoint
from jaxggml.models._registry import MODEL_TYPES

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(0, 256, (1, 32))
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 3}
WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
BASES = {
    "mistral": {"sliding_window": 8},
    "mixtral": EXPERTS | {"head_dim": 16},
    "qwen2": WINDOW,
    "qwen3": WINDOW | {"head_dim": 16},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    "granite": {"attention_multiplier": 0.25},
    "granitemoe": EXPERTS | {"attention_multiplier": 0.25},
    "granitemoeshared": EXPERTS | {"attention_multiplier": 0.25, "shared_intermediate_size": 32},
    "gpt_oss": EXPERTS | {"head_dim": 64, "sliding_window": 8},
}
# Of these types, a size may not fit the others, so any change may be refused.
NEWER = {
    settings["model_type"]: {k: v for k, v in settings.items() if not k.endswith("_token_id")}
    for name, settings in VARIANTS.items()
    if name not in ("gemma4", "gemma4-e", "deepseek-v2-lite")
}
NEWER["gemma4_text"] |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 256}
NEWER["gemma3_text"] |= {"num_hidden_layers": 2, "sliding_window_pattern": 2}
NEWER["gemma4_text"] |= {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
}
for _kind in ("qwen3_5_text", "qwen3_5_moe_text"):
    NEWER[_kind] |= {"num_hidden_layers": 2, "full_attention_interval": 2}
# The others hold one of these as their `text_config`.
KINDS = sorted(MODEL_TYPES.keys() - {"qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "mistral3"})

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPES = [
    {"rope_type": "default", "rope_theta": 50.0},
    {"type": "linear", "factor": 3.0, "attention_factor": 2.0},
    LLAMA3,
    YARN,
    YARN | {"truncate": False, "beta_fast": 4.0, "beta_slow": 0.5},
    YARN | {"attention_factor": 1.5},
    YARN | {"mscale": 3.0, "mscale_all_dim": 0.5},
    YARN | {"factor": None, "attn_factor": 0.5},
    YARN | {"factor": 0.5},
    {"rope_type": "yarn", "factor": 4.0},
]
# Each of these must convert, and give transformers' logits.
APPLIED = {
    "vocab_size": [300],
    "hidden_size": [96],
    "intermediate_size": [32],
    "moe_intermediate_size": [48],
    "shared_intermediate_size": [0],
    "num_hidden_layers": [3],
    "num_attention_heads": [2],
    "num_key_value_heads": [1],
    "head_dim": [32],
    "hidden_act": ["swish"],
    "max_position_embeddings": [64],
    "rms_norm_eps": [0.25],
    "tie_word_embeddings": [True],
    "attention_bias": [True, False],
    "mlp_bias": [True],
    "rope_parameters": ROPES,
    "sliding_window": [5],
    "use_sliding_window": [True, False],
    "max_window_layers": [0, 2],
    "layer_types": [["full_attention", "sliding_attention"], ["sliding_attention"] * 2],
    "num_experts": [5],
    "num_local_experts": [5],
    "num_experts_per_tok": [1],
    "norm_topk_prob": [True],
    **{f"{name}_multiplier": [0.5] for name in ("attention", "embedding", "residual")},
    "logits_scaling": [3.0],
    **{name: [0.5] for name in ("initializer_range", "attention_dropout", "router_jitter_noise")},
    **{f"{name}_token_id": [7] for name in ("bos", "eos", "pad")},
    **{f"output_{name}": [True] for name in ("router_logits", "hidden_states")},
    "router_aux_loss_coef": [0.5],
    "pretraining_tp": [2],
    "chunk_size_feed_forward": [4],
    "use_cache": [False],
    "return_dict": [True],
    "dtype": ["float16"],
    "transformers_version": ["4.40.0"],
    "architectures": [["Anything"]],
    "problem_type": ["regression"],
    "id2label": [{"0": "a", "1": "b"}],
    "label2id": [{"a": 0, "b": 1}],
    "linear_conv_kernel_dim": [3],
    **{f"linear_{name}_head_dim": [16] for name in ("key", "value")},
    "linear_num_key_heads": [3],
    "linear_num_value_heads": [2],
    "shared_expert_intermediate_size": [32],
    "hidden_activation": ["gelu"],
    "query_pre_attn_scalar": [5],
    **{f"{name}_logit_softcapping": [0.7] for name in ("attn", "final")},
    "use_bidirectional_attention": [True, "all", "vision"],
    "vocab_size_per_layer_input": [300],
    "hidden_size_per_layer_input": [0, 16],
    "per_layer_config": [
        {"1": {"head_dim": 16, "num_key_value_heads": 1}},
        {"0": {"head_dim": 16}},
    ],
    **{name: [True, False] for name in ("attention_k_eq_v", "enable_moe_block", "use_qk_norm")},
    **{name: [True, False] for name in ("use_double_wide_mlp", "qkv_bias", "rope_interleave")},
    **{name: [1] for name in ("num_kv_shared_layers", "top_k_experts", "n_shared_experts")},
    **{
        name: [16]
        for name in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    },
    "q_lora_rank": [None, 16],
    "first_k_dense_replace": [0, 2],
    "mlp_layer_types": [["sparse", "sparse"], ["sparse", "dense"]],
    "n_routed_experts": [16],
    "n_group": [2],
    "topk_group": [1],
    "topk_method": ["greedy"],
    "routed_scaling_factor": [0.4],
    "num_mtp_layers": [2],
    "clip_qkv": [0.5],
}
# These may instead be refused by name. Any model type gets them, whether it reads them or not.
OTHERS = {
    "hidden_act": ["gelu"],
    "is_causal": [False],
    "is_encoder_decoder": [True],
    "sliding_window": [5, None],
    "layer_types": [["sliding_attention", "full_attention"]],
    "head_dim": [32],
    "partial_rotary_factor": [0.5],
    "rope_theta": [50.0],
    "rope_scaling": [YARN, {"rope_type": "dynamic", "factor": 2.0}],
    "rope_parameters": [YARN | {"partial_rotary_factor": 0.5}],
    "attention_multiplier": [0.0],
    "swiglu_alpha": [1.0],
    "swiglu_limit": [0.5],
    "decoder_sparse_step": [2],
    "mlp_only_layers": [[0]],
    "final_logit_softcapping": [1.0],
}


@pytest.fixture(scope="module")
def transformers():
    module = pytest.importorskip("transformers")
    module.logging.disable_progress_bar()
    module.logging.set_verbosity_error()
    return module


def write_weights(transformers, folder, settings, **options):
    """Random ones for these settings, with no gain left at 1 and no bias at 0."""
    import torch

    (folder / "config.json").write_text(json.dumps(settings))
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.15, generator=generator)
    model.save_pretrained(folder, **options)
    write_tokenizer(folder)


def their_logits(transformers, folder):
    """None if transformers cannot run the checkpoint as it is."""
    import torch

    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        with torch.no_grad():
            return None if report["missing_keys"] else model(torch.tensor(TOKENS)).logits.numpy()
    except Exception:
        return None


@jax.jit
def our_logits(model):
    return model(TOKENS, model.cache(*TOKENS.shape), all_logits=True)[0]


def outcome(transformers, folder, settings):
    """The word "same", or else the message of the refusal, or what is wrong."""
    (folder / "config.json").write_text(json.dumps(settings))
    status, _, message = invoke("quantize", folder, folder / "model.gguf", "F32")
    if status:
        return message
    if (expected := their_logits(transformers, folder)) is None:
        return "converted, though transformers refuses it"
    logits = our_logits(models.load(folder / "model.gguf", precision="highest")[0])
    error = np.sum((logits - expected) ** 2) / np.sum(expected**2)
    return "same" if error < 1e-9 else f"differs by {error:.1e}"


def base(kind):
    if kind in NEWER:
        return NEWER[kind] | {"tie_word_embeddings": False}
    return (
        {"model_type": kind, "tie_word_embeddings": False} | CHECKPOINT_SIZES | BASES.get(kind, {})
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_each_setting_is_applied_or_refused_by_name(transformers, tmp_path, kind):
    fields = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[kind])}
    assert fields - APPLIED.keys() - OTHERS.keys() == set()
    changes = [
        (n, v, kind not in NEWER and n != "per_layer_config")
        for n in sorted(fields & APPLIED.keys())
        for v in APPLIED[n]
    ]
    changes += [(name, value, False) for name, values in OTHERS.items() for value in values]
    faults, refused = [], 0
    for name, value, must_convert in changes:
        settings = base(kind) | {name: value}
        try:
            write_weights(transformers, tmp_path, settings)
        except Exception:
            assert not must_convert
            continue
        result = outcome(transformers, tmp_path, settings)
        is_named = result.startswith("jaxggml: error") and (name in result or "rope" in name)
        refused += is_named
        if result != "same" and (must_convert or not is_named):
            faults.append((name, value, result))
    print(f"{kind}: {len(changes)} changes, {refused} refused")
    assert not faults, "\n".join(map(str, faults))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_each_absent_setting_has_transformers_default(transformers, tmp_path, kind):
    write_weights(transformers, tmp_path, base(kind))
    saved = json.loads((tmp_path / "config.json").read_text())
    assert outcome(transformers, tmp_path, saved) == "same"
    faults = []
    for name in saved.keys() - {"model_type", "num_hidden_layers", "vocab_size", "hidden_size"}:
        result = outcome(transformers, tmp_path, {k: v for k, v in saved.items() if k != name})
        if result != "same" and not result.startswith("jaxggml: error"):
            faults.append((name, result))
    assert not faults, "\n".join(map(str, faults))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "expert" in str(base(kind))])
def test_experts_convert_in_the_layout_that_transformers_computes_with(
    transformers, tmp_path, kind
):
    write_weights(transformers, tmp_path, base(kind), save_original_format=False)
    assert outcome(transformers, tmp_path, base(kind)) == "same"


TEXTS = ["a</s>a", " a </s> b<s>c", "def  f(x):\n    return 12345", "cafe\u0301 नमस्ते 🦙 I'LL"]


def sentencepiece(scheme):
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    if scheme == "normalizer":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(inspect.getsource(json.decoder).splitlines(), trainer)
    document = json.loads(tokenizer.to_str())
    return document | {"added_tokens": document["added_tokens"][:3]}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scheme", ["first", "always", "never", "normalizer"])
@pytest.mark.parametrize(
    "options",
    [
        {"tokenizer_class": "PreTrainedTokenizerFast"},
        {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True},
        {"tokenizer_class": "LlamaTokenizer", "legacy": True},
        {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False},
    ],
    ids=["plain", "llama", "legacy", "no-space"],
)
def test_sentencepiece_gives_transformers_ids(transformers, tmp_path, scheme, options):
    write_weights(transformers, tmp_path, base("llama") | {"vocab_size": 600})
    (tmp_path / "tokenizer.json").write_text(json.dumps(sentencepiece(scheme)))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(options))
    ours = models.Tokenizer(read_checkpoint(tmp_path)[0])
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in [*TEXTS, inspect.getsource(json.encoder)]:
        assert ours.encode(text, special=True) == theirs.encode(text), text[:40]
