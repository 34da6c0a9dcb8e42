"""DeepSeek's multi-head latent attention."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxggml as jg
from jaxggml.models.layers._basic import Linear, Norm
from jaxggml.models.layers._rope import Rope
from jaxggml.models.layers._source import Adapter, Source, Weight
from jaxggml.models.layers._states import CacheRequest, Entries, KeyValues, append
from jaxggml.models.layers._step import Step

# That of the norms within, in the models' definitions, whatever the other norms have.
_EPSILON = 1e-6


class LatentAttention(NamedTuple):
    """Every head's keys and values are projections of one latent vector, and only that is cached.

    So the keys' projection is applied to the queries instead, and the values' to the results. The
    last columns of a query and of a latent bypass those, and take the RoPE. A call whose cache
    has no room for other tokens projects the latents themselves.
    """

    norm: Norm
    q_down: Linear | None
    q_norm: Norm | None
    q: Linear
    latent: Linear
    latent_norm: Norm
    key_up: Weight | None  # [H, rank, key_size less RoPE's columns]
    # [H, value_size, rank]. Without `key_up`, it is one matrix with both, head by head.
    value_up: Weight
    output: Linear
    heads: int
    key_size: int
    rope: Rope
    scale: float
    key_adapter: Adapter | None = None  # These two have the shapes of `key_up` and `value_up`.
    value_adapter: Adapter | None = None

    @classmethod
    def read(cls, block: Source, rope: Callable[[Source, int], Rope]) -> LatentAttention:
        heads, rank = block.size("attention.head_count"), block.size("attention.kv_lora_rank")
        block.heads(heads, 1)
        # Old files describe the heads that the latent stands for, and newer ones the latent.
        is_old = block.has("attn_kv_b.weight")
        key_size, value_size = (
            block.size(f"attention.{name}_length{'' if is_old else '_mla'}")
            for name in ("key", "value")
        )
        turning = rope(block, key_size - 1)
        plain = key_size - turning.columns
        block.expect("attention.head_count_kv", heads if is_old else 1)
        adapters: tuple[Adapter | None, Adapter | None]
        if is_old:
            key_up, rows = None, heads * (plain + value_size)
            value_up = block.tensor("attn_kv_b.weight", rows, rank, split=("heads",))
            adapters = None, block.adapter("attn_kv_b", rows, rank)
        else:
            block.expect("attention.key_length", rank + turning.columns)
            block.expect("attention.value_length", rank)
            key_up = block.tensor("attn_k_b.weight", heads, rank, plain, split=("heads",))
            value_up = block.tensor("attn_v_b.weight", heads, value_size, rank, split=("heads",))
            adapters = (
                block.adapter("attn_k_b", rank, plain, heads),
                block.adapter("attn_v_b", value_size, rank, heads),
            )

        def norm(name: str, size: int) -> Norm:
            return Norm.read(block, name, size)._replace(epsilon=_EPSILON)

        linear = functools.partial(Linear.read, block, adaptable=True)
        q_rank = block.size("attention.q_lora_rank", 0)
        return cls(
            Norm.read(block, "attn_norm"),
            linear("attn_q_a", q_rank, block.width) if q_rank else None,
            norm("attn_q_a_norm", q_rank) if q_rank else None,
            linear(
                "attn_q_b" if q_rank else "attn_q",
                heads * key_size,
                q_rank or block.width,
                ("heads",),
            ),
            linear("attn_kv_a_mqa", rank + turning.columns, block.width),
            norm("attn_kv_a_norm", rank),
            key_up,
            value_up,
            linear("attn_output", block.width, heads * value_size, (None, "heads")),
            heads,
            key_size,
            turning,
            block.number("attention.scale", key_size**-0.5),
            *adapters,
        )

    @property
    def head_size(self) -> int:
        """That of the cache's one head."""
        return self.latent.weight.shape[0]

    def empty_state(self, request: CacheRequest) -> Any:
        return request.key_values(1, self.head_size, latent=True)

    def __call__(self, x: jax.Array, state: Any, step: Step) -> tuple[jax.Array, Any]:
        rank, plain = self.head_size - self.rope.columns, self.key_size - self.rope.columns
        normed = for_q = self.norm(x, step.dtype)
        if self.q_down and self.q_norm:
            for_q = self.q_norm(self.q_down(normed, step), step.dtype)
        latent, k_turning = jnp.split(self.latent.heads(normed, step, self.head_size), [rank], -1)
        q = self.q.heads(for_q, step, self.key_size)
        k = jnp.concatenate([self.latent_norm(latent), k_turning], -1)
        cos, sin = self.rope.angles(step)
        turning: Any = {"cos": cos, "sin": sin, "interleaved": self.rope.interleaved}

        if _holds_only_these_tokens(state, step):
            _, entries, state = append(state, step, k, k, None, **turning, start=rank)
            q = jg.rope(q, **turning, start=plain)
            values = _expanded(self, step, entries).attend(q, step, scale=self.scale)
        else:
            q, q_turning = jnp.split(q, [plain], -1)
            q = jnp.concatenate([_by_head(_to_latent(self), q, step), q_turning], -1)
            q, entries, state = append(state, step, q, k, None, **turning, start=rank)
            attended = entries.attend(q, step, value_size=rank, scale=self.scale)
            values = _by_head(_to_values(self), attended, step)
        return self.output(values.reshape(*x.shape[:2], -1), step), state


def _holds_only_these_tokens(state: Any, step: Step) -> bool:
    """As in a call without a cache.

    Giving each head its keys and values then costs no more than taking the queries to the latent
    space. The heads are much narrower, and have a kernel for their backward pass.
    """
    has_floats = isinstance(state, KeyValues) and isinstance(state.keys, jax.Array)
    return has_floats and state.capacity <= step.real.shape[1]


def _expanded(layer: LatentAttention, step: Step, entries: Entries) -> Entries:
    turning_size, cached = layer.rope.columns, jnp.asarray(entries.keys, step.dtype)
    latent, turning = jnp.split(cached, [layer.head_size - turning_size], -1)
    latents = jnp.broadcast_to(latent, (*latent.shape[:2], layer.heads, latent.shape[3]))
    plain = _by_head(_to_keys(layer), latents, step)
    # Unlike a concatenation, a sum lets heads that a mesh splits share the one turning part.
    keys = jnp.pad(plain, [(0, 0)] * 3 + [(0, turning_size)])
    keys += jnp.pad(turning, [(0, 0)] * 3 + [(plain.shape[3], 0)])
    return entries._replace(keys=keys, values=_by_head(_to_values(layer), latents, step))


def _by_head(linear: Linear, x: jax.Array, step: Step) -> jax.Array:
    """Multiplies `[B, T, H, D]` by a matrix for each head."""
    y = linear(jax.lax.collapse(x, 0, 2).swapaxes(0, 1), step, x.dtype).swapaxes(0, 1)
    return y.reshape(*x.shape[:2], *y.shape[1:])


def _both_ups(layer: LatentAttention, rows: slice) -> Linear:
    """Some rows of each head, from the one matrix that has the keys' and the values'."""

    def by_head(matrix: jax.Array) -> jax.Array:
        return matrix.reshape(layer.heads, -1, matrix.shape[-1])

    w, adapter = layer.value_up, layer.value_adapter
    if isinstance(w, jg.QuantizedArray):
        scale = None if w.scale is None else w.scale.reshape(())
        w = jg.QuantizedArray(by_head(w.data), w.qtype, scale)
    else:
        w = by_head(w)
    return Linear(w[:, rows], None, adapter and (adapter[0], by_head(adapter[1])[:, rows]))


def _transposed(linear: Linear) -> Linear:
    w, _, adapter = linear
    return Linear(jg.dequantize(w).mT, None, adapter and (adapter[1].mT, adapter[0].mT))


def _to_latent(layer: LatentAttention) -> Linear:
    if layer.key_up is None:
        return _transposed(_to_keys(layer))
    return Linear(layer.key_up, None, layer.key_adapter)


def _to_keys(layer: LatentAttention) -> Linear:
    if layer.key_up is None:
        return _both_ups(layer, slice(layer.key_size - layer.rope.columns))
    return _transposed(_to_latent(layer))


def _to_values(layer: LatentAttention) -> Linear:
    if layer.key_up is None:
        return _both_ups(layer, slice(layer.key_size - layer.rope.columns, None))
    return Linear(layer.value_up, None, layer.value_adapter)
