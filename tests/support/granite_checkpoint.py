"""Granite 3.1 1B-A400M as a GGUF file, made without jaxggml or PyTorch."""

import json
from pathlib import Path

import gguf
import huggingface_hub
import ml_dtypes
import numpy as np
import safetensors.numpy
from tiny_llama import CONTROL, NORMAL, gguf_writer

REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"
REVISION = "0da7a48b0276d500ce5922fd2b33944091fc6c09"
SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "rope.freq_base": "rope_theta",
}


def fetch(name):
    return Path(huggingface_hub.hf_hub_download(REPOSITORY, name, revision=REVISION))


def write_granite(path):
    """Writes the tensors that llama.cpp's converter gives with `--outtype bf16`."""
    config, tokenizer, chat = (
        json.loads(fetch(f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocab = tokenizer["model"]["vocab"] | added
    tokens = sorted(vocab, key=vocab.get)
    metadata = {f"granitemoe.{key}": config[name] for key, name in SETTINGS.items()} | {
        "general.architecture": "granitemoe",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "refact",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [CONTROL if token in added else NORMAL for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.ggml.add_bos_token": chat["add_bos_token"],
        "tokenizer.chat_template": chat["chat_template"],
    }
    with gguf_writer(path, metadata) as writer:
        for name, tensor in _tensors(config):
            if tensor.ndim == 1 or "ffn_gate_inp" in name:
                writer.add_tensor(name, tensor.astype(np.float32))
            else:
                bits = np.ascontiguousarray(tensor, ml_dtypes.bfloat16).view(np.uint8)
                writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)


def _tensors(config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    # GGUF puts the two rows that RoPE rotates together side by side.
    pairs = np.arange(head_size).reshape(2, -1).T.ravel()
    for original, tensor in safetensors.numpy.load_file(fetch("model.safetensors")).items():
        if original.endswith("input_linear.weight"):
            block = original.split(".")[2]
            for part, half in zip(("gate", "up"), np.split(tensor, 2, axis=1), strict=True):
                yield f"blk.{block}.ffn_{part}_exps.weight", half
            continue
        if original.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.reshape(-1, head_size, tensor.shape[1])[:, pairs].reshape(tensor.shape)
        yield names.get_name(original, try_suffixes=[".weight"]), tensor
