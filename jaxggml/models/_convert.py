"""The default model: SmolLM2, downloaded and quantized into a GGUF file once."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
import safetensors.flax
from tqdm import tqdm

from jaxggml import QType, quantize, save_gguf
from jaxggml.models._hub import download_files
from jaxggml.models._layers import Weight
from jaxggml.models._tokenizer import TokenType

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Pinned, because the conversion knows this checkpoint and no other.
_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")

_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}

# `general.file_type` has its own numbering.
_FILE_TYPES = {QType.F32: 0, QType.Q8_0: 7}


def default_model() -> Path:
    """The path of the quantized file. Only the first call needs the network."""
    path = huggingface_hub.cached_assets_path("jaxggml") / "SmolLM2-135M-Instruct-Q8_0.gguf"
    if not path.exists():
        convert(download(), path, QType.Q8_0)
    return path


def download() -> Path:
    """The folder that holds the original checkpoint."""
    return download_files(REPOSITORY, _FILES, _REVISION).parent


def convert(checkpoint: Path, path: Path, qtype: QType) -> None:
    """Writes a SmolLM2 checkpoint as a GGUF file whose matrices are F32 or Q8_0."""
    config = _read_json(checkpoint / "config.json")
    metadata = _model_metadata(config, qtype) | _tokenizer_metadata(checkpoint, config)
    save_gguf(path, _tensors(checkpoint, config, qtype), metadata)


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _tensors(checkpoint: Path, config: dict[str, Any], qtype: QType) -> dict[str, Weight]:
    names = {"model.embed_tokens": "token_embd", "model.norm": "output_norm"} | {
        f"model.layers.{i}.{theirs}": f"blk.{i}.{ours}"
        for i in range(config["num_hidden_layers"])
        for theirs, ours in _LAYER_NAMES.items()
    }
    head_size = config["hidden_size"] // config["num_attention_heads"]
    originals = safetensors.flax.load_file(checkpoint / "model.safetensors")
    tensors: dict[str, Weight] = {}
    for theirs, ours in tqdm(names.items(), desc="Quantizing", disable=None):
        tensor = originals.pop(f"{theirs}.weight")
        if ours.endswith(("attn_q", "attn_k")):
            tensor = _interleave_halves(tensor, head_size)
        stored = quantize(tensor, qtype if tensor.ndim == 2 else QType.F32)
        tensors[f"{ours}.weight"] = jax.block_until_ready(stored)  # Keeps the progress bar honest.
    return tensors


def _interleave_halves(weight: jax.Array, head_size: int) -> jax.Array:
    """Puts the two rows that RoPE rotates together side by side, as GGUF has them."""
    halves = weight.reshape(-1, 2, head_size // 2, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def _model_metadata(config: dict[str, Any], qtype: QType) -> dict[str, Any]:
    return {
        "general.architecture": "llama",
        "general.alignment": 64,  # So that the CPU uses every tensor in place.
        "general.name": REPOSITORY,
        "general.license": "apache-2.0",
        "general.file_type": np.uint32(_FILE_TYPES[qtype]),
        "general.quantization_version": np.uint32(2),
        "llama.block_count": np.uint32(config["num_hidden_layers"]),
        "llama.context_length": np.uint32(config["max_position_embeddings"]),
        "llama.embedding_length": np.uint32(config["hidden_size"]),
        "llama.feed_forward_length": np.uint32(config["intermediate_size"]),
        "llama.attention.head_count": np.uint32(config["num_attention_heads"]),
        "llama.attention.head_count_kv": np.uint32(config["num_key_value_heads"]),
        "llama.attention.layer_norm_rms_epsilon": np.float32(config["rms_norm_eps"]),
        "llama.rope.freq_base": np.float32(config["rope_theta"]),
    }


def _tokenizer_metadata(checkpoint: Path, config: dict[str, Any]) -> dict[str, Any]:
    tokenizer = _read_json(checkpoint / "tokenizer.json")
    vocab = tokenizer["model"]["vocab"]
    types = np.full(len(vocab), TokenType.NORMAL, np.int32)
    types[[token["id"] for token in tokenizer["added_tokens"]]] = TokenType.CONTROL
    template = _read_json(checkpoint / "tokenizer_config.json")["chat_template"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(vocab, key=vocab.get),
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": tokenizer["model"]["merges"],
        "tokenizer.ggml.bos_token_id": np.uint32(config["bos_token_id"]),
        "tokenizer.ggml.eos_token_id": np.uint32(config["eos_token_id"]),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": template,
    }
