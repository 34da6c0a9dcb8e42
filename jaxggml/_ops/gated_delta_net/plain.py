"""`gated_delta_net` in plain JAX, a chunk of tokens at a time. JAX differentiates this form.

Within a chunk, token i adds `outer(k[i], d[i])` to the state. Its correction `d[i]` depends on the
chunk's first state and on the earlier corrections, which makes a triangular system for all of them.
The backward pass keeps only some chunks' first states, and computes the rest again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core.symbolic import ceil_div
from jaxggml._ops.sequences import Tiles

_CHUNK = 64
_MOST_KEPT_STATES = 32  # For more chunks, the backward pass computes their states again too.


class Tokens(NamedTuple):
    """Each starts with an axis for the rows and one for the tokens."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    g: jax.Array
    beta: jax.Array


class Rule(NamedTuple):
    tiled_heads: bool
    exact: bool

    def advance(self, state: jax.Array, chunk: Tokens) -> tuple[jax.Array, jax.Array]:
        """The state after a chunk, and its unscaled results. A token of zeros changes nothing."""
        q, k, v, g, beta = (x.astype(jnp.float32).swapaxes(1, 2) for x in chunk)
        size, copies = g.shape[2], g.shape[1] // q.shape[1]
        q, k = (
            jnp.tile(x, (1, copies, 1, 1)) if self.tiled_heads else x.repeat(copies, 1)
            for x in (q, k)
        )
        dot = functools.partial(jnp.matmul, precision="highest" if self.exact else "default")

        # Each span has a sum of its own. Differences of one running sum would lose the digits of
        # weak decays after a strong one.
        g, beta = g[..., None], beta[..., None]
        is_later = jnp.tri(size, k=-1, dtype=bool)[None, None]
        between = jnp.tril(jnp.exp(jnp.where(is_later, g, 0).cumsum(2)))
        from_start = jnp.exp(g.cumsum(2))

        corrections = lax.linalg.triangular_solve(
            jnp.where(is_later, beta * between * dot(k, k.mT), 0),
            beta * (v - from_start * dot(k, state)),
            left_side=True,
            lower=True,
            unit_diagonal=True,
        )
        out = from_start * dot(q, state) + dot(between * dot(q, k.mT), corrections)
        state = from_start[:, :, -1:] * state + dot(k.mT * between[:, :, -1:], corrections)
        return state, out.swapaxes(1, 2)


def _scan(step: Callable[[Any, Any], Any], carry: Any, chunks: Any) -> tuple[Any, jax.Array]:
    """`lax.scan`, whose backward pass keeps about `2 * sqrt(n)` states for many chunks.

    It keeps the first state of each group of chunks, and those within the group that it is at. The
    last group is filled up with zeros, for which `step` must change nothing.
    """
    one, count = jax.checkpoint(step, prevent_cse=False), len(jax.tree.leaves(chunks)[0])
    if count <= _MOST_KEPT_STATES:
        return lax.scan(one, carry, chunks)
    size = math.isqrt(count)
    groups = ceil_div(count, size)

    def grouped(x: jax.Array) -> jax.Array:
        padding = [(0, groups * size - count)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(groups, size, *x.shape[1:])

    group = jax.checkpoint(functools.partial(lax.scan, one), prevent_cse=False)
    carry, out = lax.scan(group, carry, jax.tree.map(grouped, chunks))
    return carry, lax.collapse(out, 0, 2)[:count]


def by_rows(
    rule: Rule, states: jax.Array, tokens: Tokens, counts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The results and the last states, for sequences that have a row each."""
    rows, length = tokens.g.shape[:2]
    chunks = ceil_div(length, _CHUNK)
    size = ceil_div(length, chunks)
    is_live = jnp.arange(length, dtype=jnp.int32)[None] < counts[:, None]

    def live(x: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(is_live, range(2, x.ndim)), x, 0)

    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(live(x), [(0, chunks * size - length if i == 1 else 0) for i in range(x.ndim)])
        return x.reshape(rows, chunks, size, *x.shape[2:]).swapaxes(0, 1)

    states, out = _scan(rule.advance, states, jax.tree.map(cut, tokens))
    return live(lax.collapse(out.swapaxes(0, 1), 1, 3)[:, :length]), states


def ragged(
    rule: Rule, states: jax.Array, tokens: Tokens, starts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The same for sequences that lie end to end in one row."""
    tiles = Tiles.of(starts, tokens.g.shape[1], _CHUNK)

    def step(carry: tuple[jax.Array, jax.Array], inputs: tuple[Tokens, Any, Any, Any]) -> Any:
        (state, after), (chunk, sequence, starts_sequence, is_live) = carry, inputs
        state = jnp.where(starts_sequence, states[sequence][None], state)
        state, out = rule.advance(state, chunk)
        # Each tile overwrites its sequence's entry. Idle ones write to a spare entry at the end.
        place = jnp.where(is_live, sequence, len(states))
        return (state, lax.dynamic_update_slice_in_dim(after, state, place, 0)), out[0]

    chunks = jax.tree.map(lambda x: tiles.cut(x[0])[:, None], tokens)
    inputs = chunks, tiles.sequence, tiles.first == 0, tiles.length > 0
    (_, after), out = _scan(step, (states[:1], jnp.concatenate([states, states[:1]])), inputs)
    return tiles.join(out)[None], after[:-1]
