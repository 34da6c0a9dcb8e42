"""Attention with grouped heads, over all earlier tokens or a window of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxggml as jg
from jaxggml.models.layers._basic import Linear, Norm
from jaxggml.models.layers._rope import Rope
from jaxggml.models.layers._source import Axis, Source
from jaxggml.models.layers._states import CacheRequest, Entries, append
from jaxggml.models.layers._step import Function, Step


def read_window(block: Source, period: int = 0) -> int | None:
    """How many tokens a query of this layer sees, or None for all.

    If the file has no pattern, the last of every `period` layers sees all, or none does for 0.
    """
    if not (window := block.size("attention.sliding_window", 0)):
        return None
    if np.ndim(pattern := block.get(name := "attention.sliding_window_pattern", period)):
        return window if block.of_layer(name) else None
    period = block.size(name, period) if pattern else 0
    return window if period == 0 or ((block.index or 0) + 1) % period else None


class Attention(NamedTuple):
    """Takes the residual stream, and gives what to add to it."""

    norm: Norm
    q: Linear
    k: Linear
    v: Linear | None  # Without it, the values are the keys as they are projected.
    output: Linear
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    scale: float
    window: int | None = None
    softcap: float = 0.0
    q_norm: jax.Array | None = None  # These two are gains, for a norm of each head.
    k_norm: jax.Array | None = None
    sinks: jax.Array | None = None
    cache_scales: tuple[jax.Array | None, jax.Array | None] = (None, None)
    # Whether each query head is followed by as many values, whose sigmoid gates its result.
    gated: bool = False
    # These take the heads `[B, T, H, D]`, before their norms and RoPE.
    change_q: Function | None = None
    change_k: Function | None = None
    change_v: Function | None = None
    shares_as: str | None = None  # The name by which a `SharedAttention` finds its keys and values.

    @classmethod
    def read(
        cls,
        block: Source,
        *,
        window: int | None = None,
        rope: Callable[[Source, int], Rope] = Rope.read,
        head_norms: bool = False,
        gated: bool = False,
        has_values: bool = True,
    ) -> Attention:
        """`rope` reads that for a size of head."""
        heads, kv_heads, size = _read_heads(block, window)
        rows = {"attn_q": heads * size * (2 if gated else 1), "attn_k": kv_heads * size}
        rows |= {"attn_v": kv_heads * size} if has_values else {}
        block.unmerge("attn_qkv", **rows)
        linear = functools.partial(Linear.read, block, adaptable=True)
        key_split: tuple[Axis, ...] = ("key_heads",) if kv_heads > 1 else ()
        q, k, *v = (
            linear(name, count, block.width, ("heads",) if name == "attn_q" else key_split)
            for name, count in rows.items()
        )
        turning = rope(block, size)
        if window:
            block.expect("rope.freq_base_swa", turning.base)
            block.expect("rope.dimension_count_swa", turning.columns)
        return cls(
            Norm.read(block, "attn_norm"),
            *(q, k, v[0] if v else None),
            linear("attn_output", block.width, heads * size, (None, "heads")),
            *(heads, kv_heads, size),
            turning,
            scale=block.number("attention.scale", size**-0.5),
            window=window,
            softcap=block.number("attn_logit_softcapping", 0.0),
            q_norm=block.floats("attn_q_norm.weight", size) if head_norms else None,
            k_norm=block.floats("attn_k_norm.weight", size) if head_norms else None,
            cache_scales=(block.optional("attn_k.k_scale", 1), block.optional("attn_v.v_scale", 1)),
            gated=gated,
        )

    def empty_state(self, request: CacheRequest) -> Any:
        return request.key_values(self.kv_heads, self.head_size, self.window, self.cache_scales)

    def __call__(self, x: jax.Array, state: Any, step: Step) -> tuple[jax.Array, Any]:
        normed, size = self.norm(x, step.dtype), self.head_size
        q, k = self.q.heads(normed, step, size * (1 + self.gated)), self.k.heads(normed, step, size)
        v = self.v.heads(normed, step, size) if self.v else k
        q, gate = jnp.split(q, 2, -1) if self.gated else (q, None)
        changes = zip((self.change_q, self.change_k, self.change_v), (q, k, v), strict=True)
        q, k, v = (change(heads, step) if change else heads for change, heads in changes)
        q, entries, state = append(state, step, q, k, v, k_norm=self.k_norm, **_turning(self, step))
        if self.shares_as:
            step.shared[self.shares_as] = entries
        attended = _attend(self, q, entries, step, softcap=self.softcap, sinks=self.sinks)
        if gate is not None:
            attended *= jax.nn.sigmoid(gate)
        return self.output(attended.reshape(*x.shape[:2], -1), step), state


class SharedAttention(NamedTuple):
    """Attention over the keys and values of an earlier layer, so it has no state of its own."""

    norm: Norm
    q: Linear
    output: Linear
    q_norm: jax.Array | None
    rope: Rope
    scale: float
    window: int | None
    softcap: float
    shared: str

    @classmethod
    def read(cls, block: Source, earlier: Attention) -> SharedAttention:
        """`earlier` must have a name in `shares_as`."""
        if earlier.shares_as is None:
            raise ValueError("the earlier layer has no name in shares_as")
        heads, _, size = _read_heads(block, earlier.window)
        block.skip("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")  # Some files have them.
        linear = functools.partial(Linear.read, block, adaptable=True)
        return cls(
            Norm.read(block, "attn_norm"),
            linear("attn_q", heads * size, block.width, ("heads",)),
            linear("attn_output", block.width, heads * size, (None, "heads")),
            None if earlier.q_norm is None else block.floats("attn_q_norm.weight", size),
            *(earlier.rope, earlier.scale, earlier.window, earlier.softcap, earlier.shares_as),
        )

    def empty_state(self, request: CacheRequest) -> None:
        return None

    def __call__(self, x: jax.Array, state: None, step: Step) -> tuple[jax.Array, None]:
        entries: Entries = step.shared[self.shared]
        keys = entries.keys
        q = self.q.heads(self.norm(x, step.dtype), step, size := keys.shape[-1])
        # Queries must turn as keys of this type do. So they get a cache of it, which stays empty.
        qtype = keys.qtype if isinstance(keys, jg.QuantizedArray) else jg.QType.F32
        k = jnp.zeros((*x.shape[:2], 1, size), q.dtype)
        caches = (jg.empty_cache((x.shape[0], 1, 1, size), qtype) for _ in "kv")
        q, _, _ = jg.rope_store(q, k, k, *caches, lengths=0, hadamard=True, **_turning(self, step))
        attended = _attend(self, q, entries, step, softcap=self.softcap)
        return self.output(attended.reshape(*x.shape[:2], -1), step), None


def _read_heads(block: Source, window: int | None) -> tuple[int, int, int]:
    heads = block.size("attention.head_count")
    kv_heads = block.size("attention.head_count_kv", heads)
    block.heads(heads, kv_heads)
    size = block.size("attention.key_length", max(block.width // heads, 1))
    block.expect("attention.value_length", size)
    if window:
        size = block.size("attention.key_length_swa", size)
        block.expect("attention.value_length_swa", size)
    return heads, kv_heads, size


def _turning(layer: Attention | SharedAttention, step: Step) -> dict[str, Any]:
    """The keywords of `rope_store` that say what becomes of the queries."""
    cos, sin = layer.rope.angles(step)
    rope = {"cos": cos, "sin": sin, "interleaved": layer.rope.interleaved}
    return rope | {"q_norm": layer.q_norm, "eps": layer.norm.epsilon}


def _attend(
    layer: Attention | SharedAttention, q: jax.Array, entries: Entries, step: Step, **more: Any
) -> jax.Array:
    window = None if layer.window is None else (layer.window - 1, 0)
    return entries.attend(q, step, scale=layer.scale, local_window_size=window, **more)
