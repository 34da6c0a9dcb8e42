"""The parts of a decoder's layer. Each takes the residual stream, and normalizes it itself."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxggml import QuantizedArray, flash_attn, moe, mul_mat, rms_norm, rope_store, route
from jaxggml.models._cache import LayerCache
from jaxggml.models._config import Config

Weight = QuantizedArray | jax.Array


class Places(NamedTuple):
    """Where a call's tokens sit in their sequences. All layers share it."""

    starts: jax.Array  # [B]
    lengths: jax.Array | None  # [B]; None if there is no padding
    real: jax.Array  # [B, T]; false for padding
    cos: jax.Array  # [B, T, head_size / 2]
    sin: jax.Array


class Linear(NamedTuple):
    weight: Weight
    bias: jax.Array | None
    adapter: tuple[jax.Array, jax.Array] | None = None  # LoRA's down and up matrices.

    def __call__(self, config: Config, x: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
        multiply = functools.partial(
            mul_mat, precision=config.precision, preferred_element_type=dtype
        )
        y = multiply(self.weight, x, bias=self.bias)
        if self.adapter is None:
            return y
        down, up = self.adapter
        return y + multiply(up, multiply(down, x))


class Attention(NamedTuple):
    norm: jax.Array
    q: Linear
    k: Linear
    v: Linear
    output: Linear
    q_norm: jax.Array | None
    k_norm: jax.Array | None
    sinks: jax.Array | None
    key_scale: jax.Array | None  # For an FP8 cache.
    value_scale: jax.Array | None

    def __call__(
        self, config: Config, x: jax.Array, cache: LayerCache, places: Places, window: int | None
    ) -> tuple[jax.Array, LayerCache]:
        normed = normalize(config, x, self.norm)
        q, k, v = (
            linear(config, normed, config.dtype).reshape(*x.shape[:2], -1, config.head_size)
            for linear in (self.q, self.k, self.v)
        )
        q, keys, values = rope_store(
            q,
            k,
            v,
            *cache,
            cos=places.cos,
            sin=places.sin,
            offset=places.starts,
            lengths=places.lengths,
            interleaved=not config.rope.halves,
            q_norm=self.q_norm,
            k_norm=self.k_norm,
            eps=config.norm_epsilon,
            hadamard=True,
        )
        attended = flash_attn(
            q,
            keys,
            values,
            q_offset=places.starts,
            query_seq_lengths=places.lengths,
            scale=config.attention_scale,
            is_causal=True,
            local_window_size=None if window is None else (window - 1, 0),
            softcap=config.attention_softcap,
            sinks=self.sinks,
            hadamard=True,
            precision=config.precision,
        )
        update = self.output(config, attended.reshape(*x.shape[:2], -1))
        return x + config.residual_scale * update, LayerCache(keys, values)


class Mlp(NamedTuple):
    norm: jax.Array
    gate: Linear
    up: Linear
    down: Linear

    def __call__(self, config: Config, x: jax.Array, places: Places) -> jax.Array:
        hidden = mul_mat(
            self.up.weight,
            normalize(config, x, self.norm),
            bias=self.up.bias,
            gate=self.gate.weight,
            gate_bias=self.gate.bias,
            glu=config.architecture.glu,
            precision=config.precision,
        )
        return x + config.residual_scale * self.down(config, hidden)


class Experts(NamedTuple):
    norm: jax.Array
    router: Linear
    operands: dict[str, Any]  # Weights and biases, by their keywords in `moe`.

    def __call__(self, config: Config, x: jax.Array, places: Places) -> jax.Array:
        # The router is small, and rounding here would change which experts run.
        normed = normalize(config, x, self.norm, jnp.float32)
        logits = mul_mat(self.router.weight, normed, bias=self.router.bias, precision="highest")
        weights, ids = route(
            logits,
            config.experts_used,
            normalize=config.normalizes_routing,
            scale=config.routing_scale,
        )
        if places.lengths is not None:
            ids = jnp.where(places.real[..., None], ids, -1)  # Padding runs no expert.
        update = moe(
            normalize(config, x, self.norm),
            weights,
            ids,
            **self.operands,
            glu=config.architecture.glu,
            precision=config.precision,
            preferred_element_type=jnp.float32,
        )
        return x + config.residual_scale * update


def normalize(
    config: Config, x: jax.Array, gain: jax.Array, dtype: DTypeLike | None = None
) -> jax.Array:
    return rms_norm(x, gain, eps=config.norm_epsilon, preferred_element_type=dtype or config.dtype)
