"""A small random model of every architecture, with the keys and tensors of its real files."""

import functools

import numpy as np
from tiny_llama import random_granite, random_model, renamed, with_experts

BLOCKS = ("blk.0", "blk.1")
YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 512,
    "rope.freq_base": 1000.0,
    "context_length": 2048,
}


def llama3(**options):
    tensors, metadata = random_model(**options)
    tensors["rope_freqs.weight"] = np.arange(1, 9, dtype=np.float32)
    return tensors, metadata | {"llama.rope.freq_base": 5e5}


def mixtral(**options):
    tensors, metadata = random_model(tied=False, **options)
    tensors, settings = with_experts(tensors)
    return tensors, renamed(metadata, "llama", settings)


def qwen2(settings=(), fused=False, **options):
    tensors, metadata = random_model(biases=True, **options)
    unbiased = ("attn_output.bias", "gate.bias", "up.bias", "down.bias")
    tensors = {name: t for name, t in tensors.items() if not name.endswith(unbiased)}
    if fused:
        tensors["output.bias"] = np.cos(tensors["token_embd.weight"][:, 0] * 99)
        for name in (f"{b}.attn_{{}}.{kind}" for b in BLOCKS for kind in ("weight", "bias")):
            parts = [tensors.pop(name.format(letter)) for letter in "qkv"]
            tensors[name.format("qkv")] = np.concatenate(parts)
    return tensors, renamed(metadata, "qwen2", {"rope.freq_base": 1e6} | dict(settings))


def qwen3(settings=(), **options):
    rng = np.random.default_rng(2)
    tensors, metadata = random_model(head_size=32, **options)
    for name in (f"{block}.attn_{letter}_norm.weight" for block in BLOCKS for letter in "qk"):
        tensors[name] = rng.uniform(0.5, 2, 32).astype(np.float32)
    return tensors, renamed(metadata, "qwen3", dict(settings))


def qwen3moe(**options):
    tensors, metadata = qwen3(tied=False, **options)
    tensors, settings = with_experts(tensors, hidden=32)
    settings |= {"expert_feed_forward_length": 32, "expert_shared_feed_forward_length": 0}
    metadata = {key.replace("qwen3.", "llama."): value for key, value in metadata.items()}
    return tensors, renamed(metadata, "qwen3moe", settings)


def granite4(**options):
    """Dense, but written by the converter of the hybrids."""
    tensors, metadata = random_granite(experts=0, **options)
    settings = {
        "attention.head_count_kv": [2, 2],
        "expert_count": 0,
        "expert_used_count": 0,
        "expert_shared_feed_forward_length": 96,
        "rope.scaling.finetuned": True,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 256,
    }
    return tensors, renamed(metadata, "granite", settings)


def gpt_oss(**options):
    tensors, metadata = random_model(head_size=32, tied=False, biases=True, **options)
    tensors, settings = with_experts(tensors, biases=True)
    for block in BLOCKS:
        tensors[f"{block}.post_attention_norm.weight"] = tensors.pop(f"{block}.ffn_norm.weight")
        tensors[f"{block}.attn_sinks.weight"] = np.array([3, -1, 6, 1], np.float32)
        for name in ("gate", "up"):
            tensors[f"{block}.ffn_{name}_exps.weight"] *= 3  # So that the GLU's limit is reached.
        tensors[f"{block}.ffn_down_exps.weight"] /= 8
    settings |= YARN | {
        "expert_feed_forward_length": 96,
        "attention.sliding_window": 6,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
    }
    return tensors, renamed(metadata, "gpt-oss", settings)


ARCHITECTURES = {
    "llama3": llama3,
    "mixtral": mixtral,
    "qwen2": qwen2,
    "qwen2-yarn-fused": functools.partial(
        qwen2, YARN | {"rope.scaling.attn_factor": 0.875}, fused=True, tied=False
    ),
    "qwen3": qwen3,
    "qwen3moe-yarn": functools.partial(qwen3moe, settings=YARN),
    "granite": granite4,
    "granitemoe": functools.partial(random_granite, shared=32),
    "gpt-oss": gpt_oss,
}
