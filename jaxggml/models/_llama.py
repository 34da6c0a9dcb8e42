"""The Llama decoder, as a pure function of its weights, some tokens and a cache.

Granite is the same decoder with four constant scales, and may have experts in place of the MLP.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxggml import (
    QType,
    QuantizedArray,
    empty_cache,
    flash_attn,
    get_rows,
    moe,
    mul_mat,
    route,
    set_rows,
)
from jaxggml.models._config import Config

Weight = QuantizedArray | jax.Array


class Linear(NamedTuple):
    weight: Weight
    bias: jax.Array | None

    def __call__(self, config: Config, x: jax.Array) -> jax.Array:
        return mul_mat(self.weight, x, bias=self.bias, precision=config.precision)


class Mlp(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear

    def __call__(self, config: Config, x: jax.Array) -> jax.Array:
        hidden = mul_mat(
            self.up.weight,
            x,
            bias=self.up.bias,
            gate=self.gate.weight,
            gate_bias=self.gate.bias,
            glu="swiglu",
            precision=config.precision,
        )
        return self.down(config, hidden)


class Experts(NamedTuple):
    router: Weight
    matrices: dict[str, Any]  # Weights, by their keywords in `moe`.

    def __call__(self, config: Config, x: jax.Array) -> jax.Array:
        # The router is small, and rounding here would change which experts run.
        weights, ids = route(mul_mat(self.router, x, precision="highest"), config.experts_used)
        return moe(x, weights, ids, **self.matrices, precision=config.precision)


class Layer(NamedTuple):
    attn_norm: jax.Array
    attn_q: Linear
    attn_k: Linear
    attn_v: Linear
    attn_output: Linear
    ffn_norm: jax.Array
    ffn: Mlp | Experts


class LayerCache(NamedTuple):
    keys: Weight  # [capacity, kv_heads, head_size]
    values: Weight


Cache = tuple[LayerCache, ...]


class Llama(NamedTuple):
    """A pytree, so that `jax.jit` takes the weights as arguments, not as constants."""

    config: Config
    embeddings: Weight
    rope_frequencies: jax.Array  # [head_size / 2], in radians per position
    layers: tuple[Layer, ...]
    output_norm: jax.Array
    output: Weight

    def cache(
        self, capacity: int, key_type: str | None = None, value_type: str | None = None
    ) -> Cache:
        """An empty cache. Its types default to F16 or, at the highest precision, F32."""
        default = "F32" if self.config.precision == "highest" else "F16"
        qtypes = QType(key_type or default), QType(value_type or default)
        shape = (capacity, self.config.kv_heads, self.config.head_size)
        for qtype in qtypes:
            if self.config.head_size % qtype.block_size:
                raise ValueError(
                    f"a {qtype} cache needs heads of a multiple of {qtype.block_size} values, "
                    f"but the model's have {self.config.head_size}"
                )
        return tuple(
            LayerCache(*(empty_cache(shape, qtype) for qtype in qtypes)) for _ in self.layers
        )

    def __call__(
        self, tokens: jax.Array, cache: Cache, start: jax.Array, length: jax.Array
    ) -> tuple[jax.Array, Cache]:
        """Feeds `tokens` in from position `start`, and gives the logits after `length` of them.

        The rest is padding, whose entries in the cache the next call overwrites.
        """
        x = get_rows(self.embeddings, tokens) * self.config.embedding_scale
        positions = start + jnp.arange(len(tokens), dtype=jnp.int32)
        angles = positions.astype(jnp.float32)[:, None, None] * self.rope_frequencies
        rotation = jnp.cos(angles), jnp.sin(angles)
        updated = []
        # Unrolled, because a scan would copy each layer's weights out of their stack.
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, layer_cache = _layer(self.config, layer, layer_cache, x, positions, rotation)
            updated.append(layer_cache)
        last = _rms_norm(x[length - 1], self.output_norm, self.config.norm_epsilon)
        logits = mul_mat(self.output, last, precision=self.config.precision)
        return logits / self.config.logit_divisor, tuple(updated)


def grow(cache: Cache, capacity: int) -> Cache:
    """The same entries, with room for `capacity` tokens."""

    def longer(rows: jax.Array) -> jax.Array:
        return jnp.pad(rows, ((0, capacity - len(rows)), (0, 0), (0, 0)))

    grown: Cache = jax.tree.map(longer, cache)
    return grown


@jax.jit  # Layers of the same formats are then traced once.
def _layer(
    config: Config,
    layer: Layer,
    cache: LayerCache,
    x: jax.Array,
    positions: jax.Array,
    rotation: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, LayerCache]:
    normed = _rms_norm(x, layer.attn_norm, config.norm_epsilon)
    q, k, v = (
        linear(config, normed).reshape(len(x), -1, config.head_size)
        for linear in (layer.attn_q, layer.attn_k, layer.attn_v)
    )
    cache = LayerCache(
        set_rows(cache.keys, positions, _rope(k, *rotation), axis=0),
        set_rows(cache.values, positions, v, axis=0),
    )
    attended = flash_attn(
        _rope(q, *rotation),
        cache.keys,
        cache.values,
        q_offset=positions[0],
        scale=config.attention_scale,
        is_causal=True,
        precision=config.precision,
    ).reshape(len(x), -1)
    x += config.residual_scale * layer.attn_output(config, attended)
    normed = _rms_norm(x, layer.ffn_norm, config.norm_epsilon)
    return x + config.residual_scale * layer.ffn(config, normed), cache


def _rms_norm(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain


def _rope(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    # GGUF orders the rows of Q and K so that neighbours rotate together, not the two halves.
    even, odd = x[..., 0::2], x[..., 1::2]
    return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape)
