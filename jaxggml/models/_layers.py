"""The parts of a decoder's layer. Each takes the residual stream, and normalizes it itself."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxggml import QuantizedArray, flash_attn, moe, mul_mat, route, set_rows
from jaxggml.models._cache import LayerCache
from jaxggml.models._config import Config

Weight = QuantizedArray | jax.Array


class Places(NamedTuple):
    """Where a call's tokens sit in their sequences. All layers share it."""

    starts: jax.Array  # [B]
    lengths: jax.Array | None  # [B]; None if there is no padding
    positions: jax.Array  # [B, T]; -1 for padding
    cos: jax.Array  # [B, T, 1, head_size / 2]
    sin: jax.Array


class Linear(NamedTuple):
    weight: Weight
    bias: jax.Array | None

    def __call__(self, config: Config, x: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
        return mul_mat(
            self.weight,
            x.astype(config.dtype),
            bias=self.bias,
            precision=config.precision,
            preferred_element_type=dtype,
        )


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
        q, k, v = self._project(config, x)
        q, cache = self._rotate_and_store(config, q, k, v, cache, places)
        attended = flash_attn(
            q,
            *cache,
            q_offset=places.starts,
            query_seq_lengths=places.lengths,
            scale=config.attention_scale,
            is_causal=True,
            local_window_size=None if window is None else (window - 1, 0),
            sinks=self.sinks,
            precision=config.precision,
        )
        update = self.output(config, attended.reshape(*x.shape[:2], -1))
        return x + config.residual_scale * update, cache

    def _project(self, config: Config, x: jax.Array) -> list[jax.Array]:
        normed = rms_norm(config, x, self.norm)
        return [
            linear(config, normed, config.dtype).reshape(*x.shape[:2], -1, config.head_size)
            for linear in (self.q, self.k, self.v)
        ]

    def _rotate_and_store(
        self,
        config: Config,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        cache: LayerCache,
        places: Places,
    ) -> tuple[jax.Array, LayerCache]:
        if self.q_norm is not None and self.k_norm is not None:
            q, k = rms_norm(config, q, self.q_norm), rms_norm(config, k, self.k_norm)
        q, k = (config.rope.rotate(x.astype(jnp.float32), places.cos, places.sin) for x in (q, k))
        return q.astype(config.dtype), LayerCache(
            set_rows(cache.keys, places.positions, k, axis=1),
            set_rows(cache.values, places.positions, v, axis=1),
        )


class Mlp(NamedTuple):
    norm: jax.Array
    gate: Linear
    up: Linear
    down: Linear

    def __call__(self, config: Config, x: jax.Array, places: Places) -> jax.Array:
        hidden = mul_mat(
            self.up.weight,
            rms_norm(config, x, self.norm).astype(config.dtype),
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
        normed = rms_norm(config, x, self.norm)
        # The router is small, and rounding here would change which experts run.
        logits = mul_mat(self.router.weight, normed, bias=self.router.bias, precision="highest")
        weights, ids = route(logits, config.experts_used)
        if places.lengths is not None:
            ids = jnp.where(places.positions[..., None] < 0, -1, ids)  # Padding runs no expert.
        update = moe(
            normed.astype(config.dtype),
            weights,
            ids,
            **self.operands,
            glu=config.architecture.glu,
            precision=config.precision,
            preferred_element_type=jnp.float32,
        )
        return x + config.residual_scale * update


def rms_norm(config: Config, x: jax.Array, gain: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + config.norm_epsilon) * gain
