"""Building a decoder from a GGUF file, and refusing any file that it would run wrongly."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml import dequantize
from jaxggml.models._config import Config, Precision, read_config
from jaxggml.models._llama import Experts, Layer, Linear, Llama, Mlp, Weight
from jaxggml.models._metadata import Metadata, refuse_unused


class _Tensors:
    """Hands each tensor out once, if it has the shape that the metadata implies."""

    def __init__(self, tensors: Mapping[str, Weight]) -> None:
        self._tensors = tensors
        self.unused = set(tensors)

    def take(self, name: str, *shape: int) -> Weight:
        if name not in self.unused:
            raise ValueError(f"the model file has no tensor {name}")
        self.unused.remove(name)
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tensor.shape}, but the metadata implies {shape}")
        return tensor

    def vector(self, name: str, size: int) -> jax.Array:
        return dequantize(self.take(name, size))

    def linear(self, name: str, rows: int, columns: int) -> Linear:
        bias = self.vector(f"{name}.bias", rows) if f"{name}.bias" in self.unused else None
        return Linear(self.take(f"{name}.weight", rows, columns), bias)


def load_llama(
    file: Mapping[str, Weight], metadata: Metadata, precision: Precision = None
) -> Llama:
    config, tensors = read_config(metadata, precision), _Tensors(file)
    layers = tuple(_layer(config, tensors, f"blk.{i}") for i in range(config.layers))
    output = embeddings = tensors.take("token_embd.weight", config.vocabulary, config.width)
    if "output.weight" in tensors.unused:
        output = tensors.take("output.weight", config.vocabulary, config.width)
    output_norm = tensors.vector("output_norm.weight", config.width)
    exponents = np.arange(0, config.head_size, 2) / config.head_size
    frequencies = jnp.asarray(config.rope_base**-exponents / config.rope_stretch, jnp.float32)
    if "rope_freqs.weight" in tensors.unused:  # Despite the name, Llama 3 stores divisors here.
        frequencies /= tensors.vector("rope_freqs.weight", len(frequencies))
    refuse_unused("tensor", tensors.unused)
    return Llama(config, embeddings, frequencies, layers, output_norm, output)


def _layer(config: Config, tensors: _Tensors, block: str) -> Layer:
    width = config.width
    q_width, kv_width = config.heads * config.head_size, config.kv_heads * config.head_size
    return Layer(
        attn_norm=tensors.vector(f"{block}.attn_norm.weight", width),
        attn_q=tensors.linear(f"{block}.attn_q", q_width, width),
        attn_k=tensors.linear(f"{block}.attn_k", kv_width, width),
        attn_v=tensors.linear(f"{block}.attn_v", kv_width, width),
        attn_output=tensors.linear(f"{block}.attn_output", width, q_width),
        ffn_norm=tensors.vector(f"{block}.ffn_norm.weight", width),
        ffn=(_experts if config.experts else _mlp)(config, tensors, block),
    )


def _mlp(config: Config, tensors: _Tensors, block: str) -> Mlp:
    return Mlp(
        gate=tensors.linear(f"{block}.ffn_gate", config.hidden, config.width),
        up=tensors.linear(f"{block}.ffn_up", config.hidden, config.width),
        down=tensors.linear(f"{block}.ffn_down", config.width, config.hidden),
    )


def _experts(config: Config, tensors: _Tensors, block: str) -> Experts:
    def take(name: str, *shape: int) -> Weight:
        return tensors.take(f"{block}.ffn_{name}.weight", *shape)

    count, width, hidden, shared = config.experts, config.width, config.hidden, config.shared_hidden
    router = take("gate_inp", count, width)
    if f"{block}.ffn_gate_up_exps.weight" in tensors.unused:
        matrices = {"gate_up": take("gate_up_exps", count, 2 * hidden, width)}
    else:
        matrices = {name: take(f"{name}_exps", count, hidden, width) for name in ("gate", "up")}
    matrices["down"] = take("down_exps", count, width, hidden)
    if shared:
        matrices["shared_gate"] = take("gate_shexp", shared, width)
        matrices["shared_up"] = take("up_shexp", shared, width)
        matrices["shared_down"] = take("down_shexp", width, shared)
    return Experts(router, matrices)
