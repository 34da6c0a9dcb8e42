"""The derivative of `flash_attn` in plain JAX.

The kernel's logsumexp keeps every exponential in range, so attention becomes two plain sums over
blocks of positions. JAX differentiates those, and recomputes each block in the backward pass.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core import derivatives, scales, symbolic
from jaxggml._core.formats.decode import decode
from jaxggml._core.stack import Stack
from jaxggml._core.symbolic import ceil_div
from jaxggml._ops import hadamard
from jaxggml._ops.flash_attn.declaration import Attention, Results
from jaxggml._ops.flash_attn.layouts import by_tiles, without_pages
from jaxggml._ops.flash_attn.plain import by_cache_head, distance, logits_of, reach

_MOST_SIDE = 512  # The tokens of a tile, and the positions of a block.
_LEAST_SIDE = 32
_STEP_LOGITS = 1 << 24
_GUESSED_SEQUENCES = 8  # For a symbolic batch.


def _in_pieces(
    step: Callable[..., Any], start: Any, length: int, most: int, arrays: list[tuple[Any, int]]
) -> Any:
    """Scans `step(carry, numbers, *pieces)` over equal pieces of one axis of each tree of arrays.

    Pieces are scanned inputs, not slices, so that their cotangents are stacked and never added to
    a whole array. An axis of size 1 broadcasts, and the last piece is padded.
    """
    count = max(1, ceil_div(length, most))
    size = max(1, ceil_div(length, count))
    leaves, tree = derivatives.flatten([group for group, _ in arrays])
    axes = [axis for group, axis in arrays for _ in jax.tree.leaves(group)]

    def cut(x: jax.Array, axis: int) -> jax.Array:
        padding = [(0, count * size - length if i == axis else 0) for i in range(x.ndim)]
        shape = (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
        return jnp.moveaxis(jnp.pad(x, padding).reshape(shape), axis, 0)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one(carry: Any, inputs: tuple[jax.Array, dict[int, jax.Array]]) -> Any:
        numbers, own = inputs
        return step(carry, numbers, *tree.unflatten([own.get(i, x) for i, x in enumerate(leaves)]))

    pieces = {i: cut(x, axes[i]) for i, x in enumerate(leaves) if x.shape[axes[i]] == length}
    return lax.scan(
        one, start, (jnp.arange(count * size, dtype=jnp.int32).reshape(-1, size), pieces)
    )


def _finite(x: jax.Array) -> jax.Array:
    """A weight of zero does not hide a NaN. One that is not hidden shows in the result."""
    return jnp.where(jnp.isfinite(x), x, 0).astype(jnp.float32)


def _values(cache: Stack) -> jax.Array:
    if not cache.data.size:
        return jnp.zeros_like(cache.data, jnp.float32)
    values = _finite(decode(cache.data, cache.format))
    return values if cache.scale is None else values * scales.of_values(cache.scale, values.shape)


def attend_again(logsumexp: jax.Array, a: Attention) -> Results:
    """The result and the logsumexp, neither of which depends on the given `logsumexp[B, T, H]`."""
    base = lax.stop_gradient(jnp.where(logsumexp == -jnp.inf, 0, logsumexp))
    if a.query_starts is None:
        return _from_base(base, without_pages(a))
    return by_tiles(
        a.replace(gives_logsumexp=True),
        lambda tiled, tiles: _from_base(tiles.cut(base[0]), without_pages(tiled)),
    )


def _from_base(base: jax.Array, a: Attention) -> Results:
    sequences, tokens, heads, _ = a.q.shape
    capacity, side = a.k.shape[1], _MOST_SIDE
    lines = symbolic.known_or(sequences, _GUESSED_SEQUENCES) * heads
    while side > _LEAST_SIDE and lines * side * side > _STEP_LOGITS:
        side //= 2
    caches = a.k, a.v
    each = jnp.arange(sequences, dtype=jnp.int32)

    def tile(_: None, own: jax.Array, rows: Any, terms: Any) -> tuple[None, Any]:
        q, base = _finite(rows[0]), rows[1].swapaxes(1, 2)[..., None]
        offset, first, end = jax.vmap(lambda sequence: reach(a, sequence, own))(each)
        end = jnp.where(own[None] < tokens, end, 0)
        zeros = jnp.zeros_like(base), jnp.zeros_like(base, shape=(*base.shape[:3], a.value_size))

        def sums(seen: jax.Array, k: Stack, v: Stack | None, bias: jax.Array | None) -> Any:
            if bias is not None:
                bias = jnp.broadcast_to(bias.astype(jnp.float32), (sequences, *bias.shape[1:]))
            keys = _values(k)
            values = keys[..., : a.value_size] if v is None else _values(v)
            x = jax.vmap(functools.partial(logits_of, a=a))(q, keys, bias)
            weights = jnp.where(seen, jnp.exp(jnp.where(seen, x - base, 0)), 0)
            weigh = functools.partial(by_cache_head, "hrs,shd->hrd", a=a)
            return weights.sum(3, keepdims=True), jax.vmap(weigh)(weights, values)

        def block(totals: Any, positions: jax.Array, caches: Any, terms: Any) -> tuple[Any, None]:
            (mask, bias), at = terms, positions[None, None]
            seen = ((at >= first[..., None]) & (at < end[..., None]))[:, None]
            seen = seen if mask is None else seen & mask
            if bias is not None:
                seen &= bias != -jnp.inf
            elif a.max_bias:
                bias = -distance(offset[:, None, None], own[None, :, None] - at)[:, None]
            more = lax.cond(seen.any(), sums, lambda *_: zeros, seen, *caches, bias)
            return jax.tree.map(jnp.add, totals, more), None

        return None, _in_pieces(block, zeros, capacity, side, [(caches, 1), (terms, 3)])[0]

    def joined(x: jax.Array) -> jax.Array:
        return lax.collapse(x.transpose(1, 0, 3, 2, 4), 1, 3)[:, :tokens]

    by_tile = _in_pieces(tile, None, tokens, side, [((a.q, base), 1), ((a.mask, a.bias), 2)])[1]
    total, weighed = joined(by_tile[0])[..., 0], joined(by_tile[1])
    if a.sinks is not None:
        total += jnp.exp(a.sinks.astype(jnp.float32)[:, None] - base)
    total = jnp.where(total == 0, 1, total)
    out = hadamard.transform(weighed / total[..., None], a.hadamard_width)
    return out.astype(a.dtype), base + jnp.log(total)
