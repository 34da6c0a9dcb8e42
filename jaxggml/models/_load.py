"""Building a decoder from a GGUF file, and refusing any file that it would run wrongly."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml import dequantize
from jaxggml.models._llama import Config, Layer, Linear, Llama, Precision, Weight
from jaxggml.models._metadata import Metadata, required


def load_llama(
    tensors: Mapping[str, Weight], metadata: Metadata, precision: Precision = None
) -> Llama:
    config = read_config(metadata, precision)
    width = _size(metadata, "embedding_length")
    hidden = _size(metadata, "feed_forward_length")
    vocabulary = len(required(metadata, "tokenizer.ggml.tokens"))
    q_width, kv_width = config.heads * config.head_size, config.kv_heads * config.head_size
    unused = set(tensors)

    def take(name: str, *shape: int) -> Weight:
        if name not in unused:
            raise ValueError(f"the model file has no tensor {name}")
        unused.remove(name)
        tensor = tensors[name]
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tensor.shape}, but the metadata implies {shape}")
        return tensor

    def vector(name: str, size: int) -> jax.Array:
        return dequantize(take(name, size))

    def linear(name: str, rows: int, columns: int) -> Linear:
        bias = vector(f"{name}.bias", rows) if f"{name}.bias" in unused else None
        return Linear(take(f"{name}.weight", rows, columns), bias)

    layers = tuple(
        Layer(
            attn_norm=vector(f"blk.{i}.attn_norm.weight", width),
            attn_q=linear(f"blk.{i}.attn_q", q_width, width),
            attn_k=linear(f"blk.{i}.attn_k", kv_width, width),
            attn_v=linear(f"blk.{i}.attn_v", kv_width, width),
            attn_output=linear(f"blk.{i}.attn_output", width, q_width),
            ffn_norm=vector(f"blk.{i}.ffn_norm.weight", width),
            ffn_gate=linear(f"blk.{i}.ffn_gate", hidden, width),
            ffn_up=linear(f"blk.{i}.ffn_up", hidden, width),
            ffn_down=linear(f"blk.{i}.ffn_down", width, hidden),
        )
        for i in range(_size(metadata, "block_count"))
    )
    embeddings = take("token_embd.weight", vocabulary, width)
    output = take("output.weight", vocabulary, width) if "output.weight" in unused else embeddings
    output_norm = vector("output_norm.weight", width)
    frequencies = _rope_frequencies(metadata, config.head_size)
    if "rope_freqs.weight" in unused:  # Despite the name, Llama 3 stores divisors here.
        frequencies /= vector("rope_freqs.weight", config.head_size // 2)
    if unused:
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise ValueError(f"the Llama decoder has no use for the tensor {min(unused)}{others}")
    return Llama(config, embeddings, frequencies, layers, output_norm, output)


def read_config(metadata: Metadata, precision: Precision = None) -> Config:
    architecture = required(metadata, "general.architecture")
    if architecture != "llama":
        raise ValueError(f"unsupported architecture {architecture!r}: only 'llama' is supported")
    if experts := metadata.get("llama.expert_count"):
        raise ValueError(f"unsupported mixture of experts: llama.expert_count is {experts}")

    heads = _size(metadata, "attention.head_count")
    kv_heads = _size(metadata, "attention.head_count_kv", heads)
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} key heads evenly")
    width = _size(metadata, "embedding_length")
    head_size = _size(metadata, "attention.key_length", width // heads)
    rotated = _size(metadata, "rope.dimension_count", head_size)
    if rotated != head_size or rotated % 2:
        raise ValueError(f"unsupported RoPE over {rotated} of a head's {head_size} dimensions")
    return Config(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context_length=_size(metadata, "context_length"),
        norm_epsilon=float(required(metadata, "llama.attention.layer_norm_rms_epsilon")),
        precision=precision,
    )


def _size(metadata: Metadata, name: str, default: int | None = None) -> int:
    key = f"llama.{name}"
    size = required(metadata, key) if default is None else metadata.get(key, default)
    if not isinstance(size, int | np.integer) or size < 1:
        raise ValueError(f"{key} must be one positive integer, not {size}")
    return int(size)


def _rope_frequencies(metadata: Metadata, head_size: int) -> jax.Array:
    scaling = metadata.get("llama.rope.scaling.type", "linear")
    if scaling not in ("none", "linear"):
        raise ValueError(f"unsupported RoPE scaling {scaling!r}: only 'linear' is supported")
    if (gain := metadata.get("llama.rope.scaling.attn_factor", 1)) != 1:
        raise ValueError(f"unsupported RoPE scaling: llama.rope.scaling.attn_factor is {gain}")
    factor = metadata.get("llama.rope.scaling.factor", metadata.get("llama.rope.scale_linear"))
    stretch = float(factor) if factor and scaling == "linear" else 1.0
    base = float(metadata.get("llama.rope.freq_base", 10000.0))
    return jnp.asarray(base ** -(np.arange(0, head_size, 2) / head_size) / stretch, jnp.float32)
