"""Building a decoder from a file's tensors, and refusing any that it would run wrongly."""

import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp

from jaxggml import dequantize
from jaxggml.models._config import Config
from jaxggml.models._decoder import Layer, Model
from jaxggml.models._layers import Attention, Experts, Linear, Mlp, Weight
from jaxggml.models._metadata import refuse_unused


class _Tensors:
    """Hands each tensor out once, if it has the shape that the metadata implies."""

    def __init__(self, names: Iterable[str], read: Callable[[str], Weight]) -> None:
        self._read = read
        self.unused = set(names)

    def take(self, name: str, *shape: int) -> Weight:
        if name not in self.unused:
            raise ValueError(f"the model file has no tensor {name}")
        # An input scale tells how to round activations to FP8 or FP4, which the decoder never does.
        self.unused -= {name, name.removesuffix(".weight") + ".input_scale"}
        tensor = self._read(name)
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tensor.shape}, but the metadata implies {shape}")
        return tensor

    def floats(self, name: str, *shape: int) -> jax.Array:
        return dequantize(self.take(name, *shape))

    def optional(self, name: str, size: int) -> jax.Array | None:
        return self.floats(name, size) if name in self.unused else None

    def linear(self, name: str, rows: int, columns: int) -> Linear:
        weight = self.take(f"{name}.weight", rows, columns)
        return Linear(weight, self.optional(f"{name}.bias", rows))

    def cache_scale(self, name: str) -> jax.Array | None:
        scale = self.optional(name, 1)
        if scale is not None and not 0 < scale.item() < math.inf:
            raise ValueError(f"{name} must be a positive number, not {scale.item()}")
        return scale


def build_model(config: Config, names: Iterable[str], read: Callable[[str], Weight]) -> Model:
    tensors, ffn = _Tensors(names, read), _experts if config.experts else _mlp
    layers = tuple(
        Layer(_attention(config, tensors, f"blk.{i}"), ffn(config, tensors, f"blk.{i}"))
        for i in range(config.layers)
    )
    output = embeddings = tensors.take("token_embd.weight", config.vocabulary, config.width)
    if "output.weight" in tensors.unused:
        output = tensors.take("output.weight", config.vocabulary, config.width)
    head = Linear(output, tensors.optional("output.bias", config.vocabulary))
    output_norm = tensors.floats("output_norm.weight", config.width)
    frequencies = jnp.asarray(config.rope.frequencies(config.head_size), jnp.float32)
    # Despite the name, Llama 3 stores divisors here.
    if (divisors := tensors.optional("rope_freqs.weight", len(frequencies))) is not None:
        frequencies /= divisors
    refuse_unused("tensor", tensors.unused)
    return Model(config, embeddings, frequencies, layers, output_norm, head)


def _attention(config: Config, tensors: _Tensors, block: str) -> Attention:
    def vector(name: str, size: int, present: bool) -> jax.Array | None:
        return tensors.floats(f"{block}.attn_{name}.weight", size) if present else None

    q, k, v = _projections(config, tensors, block)
    return Attention(
        norm=tensors.floats(f"{block}.attn_norm.weight", config.width),
        q=q,
        k=k,
        v=v,
        output=tensors.linear(f"{block}.attn_output", *q.weight.shape[::-1]),
        q_norm=vector("q_norm", config.head_size, config.architecture.qk_norm),
        k_norm=vector("k_norm", config.head_size, config.architecture.qk_norm),
        sinks=vector("sinks", config.heads, config.architecture.sinks),
        key_scale=tensors.cache_scale(f"{block}.attn_k.k_scale"),
        value_scale=tensors.cache_scale(f"{block}.attn_v.v_scale"),
    )


def _projections(config: Config, tensors: _Tensors, block: str) -> list[Linear]:
    """Q, K and V, which a file may hold as the rows of one matrix."""
    heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
    rows = {f"{block}.attn_{name}": count * config.head_size for name, count in heads.items()}
    if f"{block}.attn_qkv.weight" not in tensors.unused:
        return [tensors.linear(name, size, config.width) for name, size in rows.items()]
    weight, bias, _ = tensors.linear(f"{block}.attn_qkv", sum(rows.values()), config.width)
    parts, end = [], 0
    for name, size in rows.items():
        start, end = end, end + size
        own = tensors.optional(f"{name}.bias", size) if bias is None else bias[start:end]
        parts.append(_split(config, name, Linear(weight[start:end], own)))
    return parts


def _split(config: Config, name: str, part: Linear) -> Linear:
    """Splits some rows of a merged matrix, which every device has read whole."""
    if config.parallel is None:
        return part
    rows = config.parallel.of_tensor(f"{name}.weight", part.weight.shape)
    # A scale has one row.
    split: Linear = jax.tree.map(lambda x: jax.device_put(x, rows) if len(x) > 1 else x, part)
    return split


def _ffn_norm(config: Config, tensors: _Tensors, block: str) -> jax.Array:
    return tensors.floats(f"{block}.{config.architecture.ffn_norm}.weight", config.width)


def _mlp(config: Config, tensors: _Tensors, block: str) -> Mlp:
    return Mlp(
        norm=_ffn_norm(config, tensors, block),
        gate=tensors.linear(f"{block}.ffn_gate", config.hidden, config.width),
        up=tensors.linear(f"{block}.ffn_up", config.hidden, config.width),
        down=tensors.linear(f"{block}.ffn_down", config.width, config.hidden),
    )


def _experts(config: Config, tensors: _Tensors, block: str) -> Experts:
    def take(name: str, *shape: int) -> Linear:
        stem, biased = f"{block}.ffn_{name}", config.architecture.expert_biases
        weight = tensors.take(f"{stem}.weight", *shape)
        return Linear(weight, tensors.floats(f"{stem}.bias", *shape[:-1]) if biased else None)

    width, hidden, shared = config.width, config.hidden, config.shared_hidden
    router = take("gate_inp", config.experts, width)
    if f"{block}.ffn_gate_up_exps.weight" in tensors.unused:
        shapes = {"gate_up": (2 * hidden, width), "down": (width, hidden)}
    else:
        shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    operands: dict[str, Weight | None] = {}
    for name, shape in shapes.items():
        stack = take(f"{name}_exps", config.experts, *shape)
        operands |= {name: stack.weight, f"{name}_bias": stack.bias}
    if shared:
        shapes = {"gate": (shared, width), "up": (shared, width), "down": (width, shared)}
        for name, shape in shapes.items():
            operands[f"shared_{name}"] = tensors.take(f"{block}.ffn_{name}_shexp.weight", *shape)
    return Experts(_ffn_norm(config, tensors, block), router, operands)
