"""`flash_attn` in plain JAX. ffi/core/attention.h defines the same rules for the kernels.

A tile is some tokens of one sequence. It walks over the positions that they can see, decoding one
block of them at a time, so memory depends on neither the number of tokens nor the capacity.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml import _scale
from jaxggml._formats.decode import decode
from jaxggml._ops import hadamard, logits, symbolic
from jaxggml._ops.operands import MAX_INDEX, Stack
from jaxggml._ops.symbolic import ceil_div

if TYPE_CHECKING:
    from jaxggml._ops.attention import Operands, Results, Rule

_MOST_TOKENS = 256
_MOST_POSITIONS = 256
_STEP_VALUES = 1 << 22  # Tiles share a step while their logits and decoded blocks fit this.


class _Softmax(NamedTuple):
    """The state over some positions: `[H, t]`, `[H, t]` and `[H, t, Dv]`."""

    peak: jax.Array
    total: jax.Array
    weighed: jax.Array


def attend(a: Operands, *, rule: Rule) -> Results:
    sequences, tokens, heads, _ = a.q.shape
    tiles = ceil_div(tokens, _MOST_TOKENS)
    height = ceil_div(tokens, tiles)
    block = min(a.k.shape[0] // sequences, _MOST_POSITIONS)
    tile_values = block * (height * heads + a.k.shape[1] * (a.k.shape[2] + a.v.shape[2]))
    count = sequences * tiles
    steps = ceil_div(count, max(1, _STEP_VALUES // max(tile_values, 1)))
    steps, together = (count, 1) if symbolic.is_symbolic(count) else (steps, ceil_div(count, steps))

    def tile(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        # A sequence's last tile overlaps the one before, so that no operand needs padding.
        token = jnp.minimum(index % tiles * height, tokens - height)
        return _tile(a, rule, index // tiles, token, height, block)

    def joined(x: jax.Array) -> jax.Array:
        x = lax.collapse(x, 0, 2)[:count].reshape(sequences, tiles * height, *x.shape[3:])
        whole = (tiles - 1) * height
        return jnp.concatenate([x[:, :whole], x[:, whole - tokens :]], 1)

    indices = jnp.minimum(jnp.arange(steps * together, dtype=jnp.int32), count - 1)
    out, residual = map(joined, lax.map(jax.vmap(tile), indices.reshape(steps, together)))
    return out, residual if rule.residual else None


def reach(
    a: Operands, rule: Rule, sequence: jax.Array, own: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A sequence's offset, and for its tokens `own`, where the positions they see begin and end."""
    tokens, capacity = a.q.shape[1], a.k.shape[0] // a.q.shape[0]

    def number(numbers: jax.Array | None, default: int) -> jax.Array:
        return jnp.int32(default) if numbers is None else numbers[sequence % numbers.shape[0]]

    offset = number(a.q_offsets, rule.q_offset)
    length = number(a.kv_lengths, capacity).clip(0, capacity)
    first = (_shifted(offset, -rule.reach_back, -tokens, capacity) + own).clip(0, length)
    end = (_shifted(offset, rule.reach_ahead + 1, -tokens, capacity) + own).clip(0, length)
    return offset, first, jnp.where(own < number(a.q_lengths, tokens), end, 0)


def _tile(
    a: Operands, rule: Rule, sequence: jax.Array, token: jax.Array, height: int, block: int
) -> tuple[jax.Array, jax.Array]:
    sequences, _, heads, _ = a.q.shape
    capacity = a.k.shape[0] // sequences
    own = token + jnp.arange(height, dtype=jnp.int32)
    offset, first, end = reach(a, rule, sequence, own)
    q = _window(a.q, (sequence, token), (1, height))[0].astype(jnp.float32)

    def step(index: jax.Array, state: _Softmax) -> _Softmax:
        wanted = first[0] + index * block
        start = jnp.minimum(wanted, capacity - block)
        positions = start + jnp.arange(block, dtype=jnp.int32)
        seen = (positions >= jnp.maximum(first, wanted)[:, None]) & (positions < end[:, None])
        k, v = (_decoded(cache, sequence * capacity + start, block) for cache in (a.k, a.v))

        def part(x: jax.Array) -> jax.Array:
            return _window(x, (sequence, 0, token, start), (1, heads, height, block))[0]

        bias = None if a.bias is None else part(a.bias).astype(jnp.float32)
        if a.mask is not None:
            seen = seen & part(a.mask)
        if bias is not None:
            seen = seen & (bias != -jnp.inf)
        elif rule.max_bias:
            bias = -distance(offset, own[:, None] - positions)
        return _absorb(state, jnp.where(seen, logits_of(q, k, bias, rule), -jnp.inf), v, rule)

    # Under shard_map, these must vary over the same axes as the operands.
    zeros = jnp.zeros_like(q, shape=(heads, height))
    state = _Softmax(zeros - jnp.inf, zeros, jnp.zeros_like(q, shape=(heads, height, a.v.shape[2])))
    if block:
        state = lax.fori_loop(jnp.int32(0), -((first[0] - end.max()) // block), step, state)
    out, residual = _finish(state, a.sinks)
    out = hadamard.transform(out, rule.hadamard_width)
    return out.swapaxes(0, 1).astype(rule.dtype), residual.T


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


def _decoded(cache: Stack, cell: jax.Array, count: int) -> jax.Array:
    shape = count, *cache.shape[1:]
    if not cache.data.size:
        return jnp.zeros(shape, jnp.float32)
    values = decode(_window(cache.data, (cell,), (count,)), cache.qtype)
    if cache.scale is None:
        return values
    return values * _scale.of_values(_window(cache.scale, (cell,), (count,)), shape)


def by_cache_head(subscripts: str, x: jax.Array, cache: jax.Array, rule: Rule) -> jax.Array:
    """Multiplies the rows of `x[H, t, :]` by the head of `cache[s, Hkv, :]` that they share."""
    (heads, height, width), kv_heads = x.shape, cache.shape[1]
    precision = lax.Precision.HIGHEST if rule.exact else lax.Precision.DEFAULT
    grouped = x.reshape(kv_heads, heads // kv_heads * height, width)
    y = jnp.einsum(subscripts, grouped, cache, precision=precision)
    return y.reshape(heads, height, y.shape[-1])


def logits_of(q: jax.Array, k: jax.Array, bias: jax.Array | None, rule: Rule) -> jax.Array:
    x = rule.scale * by_cache_head("hrd,shd->hrs", q.swapaxes(0, 1), k, rule)
    if rule.softcap:
        x = rule.softcap * jnp.tanh(x / rule.softcap)
    return x if bias is None else x + logits.slopes(rule.max_bias, len(x))[:, None, None] * bias


def _base(peak: jax.Array) -> jax.Array:
    """What to subtract from logits: minus infinity would give NaN where all are hidden."""
    return jnp.where(peak == -jnp.inf, 0, peak)


def _absorb(state: _Softmax, x: jax.Array, v: jax.Array, rule: Rule) -> _Softmax:
    """Adds positions with the logits `x[H, t, s]` and the values `v[s, Hkv, Dv]`."""
    peak = jnp.maximum(state.peak, x.max(-1))
    kept, weights = jnp.exp(state.peak - _base(peak)), jnp.exp(x - _base(peak)[..., None])
    # A weight of zero does not hide a NaN, so those stay out of the product and rejoin it after.
    finite = jnp.isfinite(v)
    weighed = by_cache_head("hrs,shd->hrd", weights, jnp.where(finite, v, 0), rule)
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
