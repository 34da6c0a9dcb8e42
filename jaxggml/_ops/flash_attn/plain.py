"""`flash_attn` in plain JAX. ffi/core/attention.h defines the same rules for the kernels.

A tile is some tokens of one sequence. It walks over the positions that they can see, decoding one
block of them at a time, so memory depends on neither the number of tokens nor the capacity.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core import scales, symbolic
from jaxggml._core.checks import MAX_INDEX
from jaxggml._core.formats.decode import decode
from jaxggml._core.stack import Stack
from jaxggml._core.symbolic import ceil_div
from jaxggml._ops import hadamard, logits, sequences
from jaxggml._ops.flash_attn.declaration import Attention, Results

_MOST_TOKENS = 256
_MOST_POSITIONS = 256
_STEP_VALUES = 1 << 22  # Tiles share a step while their logits and decoded blocks fit this.


class _Softmax(NamedTuple):
    """The state over some positions: `[H, t]`, `[H, t]` and `[H, t, Dv]`."""

    peak: jax.Array
    total: jax.Array
    weighed: jax.Array


def attend(a: Attention) -> Results:
    rows, tokens, heads, _ = a.q.shape
    tiles = ceil_div(tokens, _MOST_TOKENS)
    height = ceil_div(tokens, tiles)
    block = min(a.capacity, _MOST_POSITIONS)
    tile_values = block * (height * heads + a.k.shape[2] * (a.k.shape[3] + a.value_size))
    count = rows * tiles
    steps = ceil_div(count, max(1, _STEP_VALUES // max(tile_values, 1)))
    steps, together = (count, 1) if symbolic.is_symbolic(count) else (steps, ceil_div(count, steps))

    def tile(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        # A sequence's last tile overlaps the one before, so that no operand needs padding.
        token = jnp.minimum(index % tiles * height, tokens - height)
        return _tile(a, index // tiles, token, height, block)

    def joined(x: jax.Array) -> jax.Array:
        x = lax.collapse(x, 0, 2)[:count].reshape(rows, tiles * height, *x.shape[3:])
        whole = (tiles - 1) * height
        return jnp.concatenate([x[:, :whole], x[:, whole - tokens :]], 1)

    indices = jnp.minimum(jnp.arange(steps * together, dtype=jnp.int32), count - 1)
    out, logsumexp = map(joined, lax.map(jax.vmap(tile), indices.reshape(steps, together)))
    return out, logsumexp if a.gives_logsumexp else None


def reach(
    a: Attention, sequence: jax.Array, own: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A sequence's offset, and for its tokens `own`, where the positions they see begin and end."""
    tokens, capacity = a.q.shape[1], a.capacity

    def number(numbers: jax.Array | None, default: int) -> jax.Array:
        return jnp.int32(default) if numbers is None else numbers[sequence % numbers.shape[0]]

    offset = number(a.q_offsets, a.q_offset)
    length = number(a.kv_lengths, capacity).clip(0, capacity)
    first = (_shifted(offset, -a.reach_back, -tokens, capacity) + own).clip(0, length)
    end = (_shifted(offset, a.reach_ahead + 1, -tokens, capacity) + own).clip(0, length)
    return offset, first, jnp.where(own < number(a.q_lengths, tokens), end, 0)


def _tile(
    a: Attention, sequence: jax.Array, token: jax.Array, height: int, block: int
) -> tuple[jax.Array, jax.Array]:
    heads, capacity = a.q.shape[2], a.capacity
    own = token + jnp.arange(height, dtype=jnp.int32)
    offset, first, end = reach(a, sequence, own)
    q = _window(a.q, (sequence, token), (1, height))[0].astype(jnp.float32)

    def step(index: jax.Array, state: _Softmax) -> _Softmax:
        wanted = first[0] + index * block
        start = jnp.minimum(wanted, capacity - block)
        positions = start + jnp.arange(block, dtype=jnp.int32)
        seen = (positions >= jnp.maximum(first, wanted)[:, None]) & (positions < end[:, None])
        if a.page_table is None:
            take = functools.partial(_window, starts=(sequence * capacity + start,), sizes=(block,))
        else:
            cells = sequences.cells(a.page_table, a.k.shape, sequence, positions)
            take = functools.partial(_gathered, cells=cells)
            seen &= cells[None] >= 0
        k = _decoded(a.k.folded(), take, block)
        v = k[..., : a.value_size] if a.v is None else _decoded(a.v.folded(), take, block)

        def part(x: jax.Array) -> jax.Array:
            return _window(x, (sequence, 0, token, start), (1, heads, height, block))[0]

        bias = None if a.bias is None else part(a.bias).astype(jnp.float32)
        if a.mask is not None:
            seen = seen & part(a.mask)
        if bias is not None:
            seen = seen & (bias != -jnp.inf)
        elif a.max_bias:
            bias = -distance(offset, own[:, None] - positions)
        return _absorb(state, jnp.where(seen, logits_of(q, k, bias, a), -jnp.inf), v, a)

    # Under shard_map, these must vary over the same axes as the operands.
    zeros = jnp.zeros_like(q, shape=(heads, height))
    state = _Softmax(zeros - jnp.inf, zeros, jnp.zeros_like(q, shape=(heads, height, a.value_size)))
    if block:
        state = lax.fori_loop(jnp.int32(0), -((first[0] - end.max()) // block), step, state)
    out, logsumexp = _finish(
        state, None if a.sinks is None else a.sinks[sequence % a.sinks.shape[0]]
    )
    out = hadamard.transform(out, a.hadamard_width)
    return out.swapaxes(0, 1).astype(a.dtype), logsumexp.T


def _shifted(offset: jax.Array, shift: int, lowest: int, highest: int) -> jax.Array:
    """`clip(offset + shift, lowest, highest)`, where the sum may not fit int32."""
    low, high = (min(max(bound - shift, ~MAX_INDEX), MAX_INDEX) for bound in (lowest, highest))
    return offset.clip(low, high) - low + min(max(low + shift, lowest), highest)


def distance(offset: jax.Array, steps: jax.Array) -> jax.Array:
    """`abs(offset + steps)` in float32, where the sum may not fit int32."""
    near = offset.clip(-(2**30), 2**30)
    return abs((near + steps).astype(jnp.float32) + (offset - near).astype(jnp.float32))


def _window(x: jax.Array, starts: tuple[jax.Array | int, ...], sizes: tuple[int, ...]) -> jax.Array:
    """A slice of the leading axes. Those of size 1 stay so, and broadcast."""
    corner = [jnp.int32(start) for start in (*starts, *[0] * (x.ndim - len(starts)))]
    # Otherwise XLA's CPU backend widens all of a bfloat16 array, once, before the loop.
    x, corner = lax.optimization_barrier((x, corner))
    shape = [*map(symbolic.least, sizes, x.shape), *x.shape[len(sizes) :]]
    return lax.dynamic_slice(x, corner, shape, allow_negative_indices=False)


def _gathered(x: jax.Array, cells: jax.Array) -> jax.Array:
    x, cells = lax.optimization_barrier((x, cells))  # As in `_window`.
    return x.at[cells].get(mode="clip")


def _decoded(cache: Stack, take: Callable[[jax.Array], jax.Array], count: int) -> jax.Array:
    """The `count` cells that `take` chooses."""
    shape = count, *cache.shape[1:]
    if not cache.data.size:
        return jnp.zeros(shape, jnp.float32)
    values = decode(take(cache.data), cache.format)
    return values if cache.scale is None else values * scales.of_values(take(cache.scale), shape)


def by_cache_head(subscripts: str, x: jax.Array, cache: jax.Array, a: Attention) -> jax.Array:
    """Multiplies the rows of `x[H, t, :]` by the head of `cache[s, Hkv, :]` that they share."""
    (heads, height, width), kv_heads = x.shape, cache.shape[1]
    precision = lax.Precision.HIGHEST if a.exact else lax.Precision.DEFAULT
    grouped = x.reshape(kv_heads, heads // kv_heads * height, width)
    y = jnp.einsum(subscripts, grouped, cache, precision=precision)
    return y.reshape(heads, height, y.shape[-1])


def logits_of(q: jax.Array, k: jax.Array, bias: jax.Array | None, a: Attention) -> jax.Array:
    x = a.scale * by_cache_head("hrd,shd->hrs", q.swapaxes(0, 1), k, a)
    if a.softcap:
        x = a.softcap * jnp.tanh(x / a.softcap)
    return x if bias is None else x + logits.slopes(a.max_bias, len(x))[:, None, None] * bias


def _base(peak: jax.Array) -> jax.Array:
    """What to subtract from logits: minus infinity would give NaN where all are hidden."""
    return jnp.where(peak == -jnp.inf, 0, peak)


def _absorb(state: _Softmax, x: jax.Array, v: jax.Array, a: Attention) -> _Softmax:
    """Adds positions with the logits `x[H, t, s]` and the values `v[s, Hkv, Dv]`."""
    peak = jnp.maximum(state.peak, x.max(-1))
    kept, weights = jnp.exp(state.peak - _base(peak)), jnp.exp(x - _base(peak)[..., None])
    # A weight of zero does not hide a NaN, so those stay out of the product and rejoin it after.
    finite = jnp.isfinite(v)
    weighed = by_cache_head("hrs,shd->hrd", weights, jnp.where(finite, v, 0), a)
    bad = ~finite.all(-1).T.repeat(len(x) // v.shape[1], 0)[:, None]
    weighed = jnp.where((bad & (x != -jnp.inf)).any(-1, keepdims=True), jnp.nan, weighed)
    total = state.total * kept + weights.sum(-1)
    return _Softmax(peak, total, state.weighed * kept[..., None] + weighed)


def _finish(state: _Softmax, sinks: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    sink = -jnp.inf if sinks is None else sinks.astype(jnp.float32)[:, None]
    top = _base(jnp.maximum(state.peak, sink))
    own = jnp.exp(state.peak - top)
    total = state.total * own + jnp.exp(sink - top)
    factor = jnp.where(state.total == 0, 0, own / total)
    return state.weighed * factor[..., None], top + jnp.log(total)
