"""Building a decoder from a GGUF file, and refusing any file that it would run wrongly."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxggml import dequantize, open_gguf
from jaxggml.models._config import Config, Precision, read_config
from jaxggml.models._decoder import Layer, Model
from jaxggml.models._layers import Attention, Experts, Linear, Mlp, Weight
from jaxggml.models._metadata import Metadata, has_tokenizer, refuse_unused

if TYPE_CHECKING:
    from jaxggml.models._tokenizer import Tokenizer


def load(
    path: str | os.PathLike[str], *, precision: Precision = None, dtype: DTypeLike | None = None
) -> tuple[Model, Tokenizer | None]:
    """Puts a GGUF model on JAX's default device.

    Args:
        path: The file, or any shard of a split one.
        precision: None or "highest", for every product and for attention.
        dtype: The activations' type: float32, which is the default, bfloat16 or float16. The
            residual stream, the router and the logits are float32 in any case.

    Returns:
        The model and its tokenizer, which is None if the file says that it has none.

    Raises:
        ValueError: The file needs something that the decoder does not do.
    """
    if precision not in (None, "highest"):
        raise ValueError(f"precision must be None or 'highest', not {precision!r}")
    name = jnp.dtype("float32" if dtype is None else dtype).name
    if name not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {name}")
    file = open_gguf(path)
    config = dataclasses.replace(read_config(file.metadata), precision=precision, dtype=name)
    tokenizer = _tokenizer(file.metadata) if has_tokenizer(file.metadata) else None
    return _model(config, _Tensors(file)), tokenizer


def _tokenizer(metadata: Metadata) -> Tokenizer:
    try:
        from jaxggml.models._tokenizer import Tokenizer
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error.name} is missing: install the 'generate' extra, jaxggml[generate]"
        ) from error
    return Tokenizer(metadata)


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


def _model(config: Config, tensors: _Tensors) -> Model:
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
    return Model(config, embeddings, frequencies, layers, output_norm, Linear(output, None))


def _layer(config: Config, tensors: _Tensors, block: str) -> Layer:
    width = config.width
    q_width, kv_width = config.heads * config.head_size, config.kv_heads * config.head_size
    attention = Attention(
        norm=tensors.vector(f"{block}.attn_norm.weight", width),
        q=tensors.linear(f"{block}.attn_q", q_width, width),
        k=tensors.linear(f"{block}.attn_k", kv_width, width),
        v=tensors.linear(f"{block}.attn_v", kv_width, width),
        output=tensors.linear(f"{block}.attn_output", width, q_width),
        q_norm=None,
        k_norm=None,
        sinks=None,
        key_scale=None,
        value_scale=None,
    )
    norm = tensors.vector(f"{block}.ffn_norm.weight", width)
    return Layer(attention, (_experts if config.experts else _mlp)(config, tensors, block, norm))


def _mlp(config: Config, tensors: _Tensors, block: str, norm: jax.Array) -> Mlp:
    return Mlp(
        norm=norm,
        gate=tensors.linear(f"{block}.ffn_gate", config.hidden, config.width),
        up=tensors.linear(f"{block}.ffn_up", config.hidden, config.width),
        down=tensors.linear(f"{block}.ffn_down", config.width, config.hidden),
    )


def _experts(config: Config, tensors: _Tensors, block: str, norm: jax.Array) -> Experts:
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
    return Experts(norm, Linear(router, None), matrices)
