"""`gated_delta_net` in plain JAX, a chunk of tokens at a time. JAX differentiates this form.

Within a chunk, token i adds `outer(k[i], d[i])` to the state. Its correction `d[i]` depends on the
chunk's first state and on the earlier corrections, which makes a triangular system for all of them.
A group of chunks solves its systems at once, which leaves two products to the loop over them. The
backward pass keeps only each group's first state, and computes the rest again.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core.symbolic import ceil_div
from jaxggml._ops.sequences import Tiles

_CHUNK = 64
_MOST_KEPT_STATES = 32  # More chunks than this make several groups.


class Tokens(NamedTuple):
    """Each starts with an axis for the rows and one for the tokens."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    g: jax.Array
    beta: jax.Array


class _Chunk(NamedTuple):
    """What follows from a chunk's tokens alone. Each starts with the axes `[rows, heads]`."""

    # The corrections are `from_values - from_state @ state`.
    from_values: jax.Array
    from_state: jax.Array
    # The results are `queries @ state + scores @ corrections`.
    queries: jax.Array
    scores: jax.Array
    # The next state is `decay * state + keys @ corrections`.
    decay: jax.Array
    keys: jax.Array


class Rule(NamedTuple):
    tiled_heads: bool
    exact: bool

    def dot(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(a, b, precision="highest" if self.exact else "default")

    def prepare(self, tokens: Tokens) -> _Chunk:
        """A token of zeros changes nothing."""
        q, k, v, g, beta = (x.astype(jnp.float32).swapaxes(1, 2) for x in tokens)
        size, copies = g.shape[2], g.shape[1] // q.shape[1]
        q, k = (
            jnp.tile(x, (1, copies, 1, 1)) if self.tiled_heads else x.repeat(copies, 1)
            for x in (q, k)
        )

        # Each span has a sum of its own. Differences of one running sum would lose the digits of
        # weak decays after a strong one.
        g, beta = g[..., None], beta[..., None]
        is_later = jnp.tri(size, k=-1, dtype=bool)[None, None]
        between = jnp.tril(jnp.exp(jnp.where(is_later, g, 0).cumsum(2)))
        from_start = jnp.exp(g.cumsum(2))

        solved = lax.linalg.triangular_solve(
            jnp.where(is_later, beta * between * self.dot(k, k.mT), 0),
            beta * jnp.eye(size, dtype=jnp.float32)[None, None],
            left_side=True,
            lower=True,
            unit_diagonal=True,
        )
        return _Chunk(
            from_values=self.dot(solved, v),
            from_state=self.dot(solved, from_start * k),
            queries=from_start * q,
            scores=between * self.dot(q, k.mT),
            decay=from_start[:, :, -1:],
            keys=k.mT * between[:, :, -1:],
        )

    def advance(self, state: jax.Array, chunk: _Chunk) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        """The state after a chunk. Its results need the one before, and the corrections."""
        corrections = chunk.from_values - self.dot(chunk.from_state, state)
        return chunk.decay * state + self.dot(chunk.keys, corrections), (state, corrections)


def _scan(
    rule: Rule, step: Callable[..., Any], carry: Any, chunks: Tokens, *others: jax.Array
) -> tuple[Any, jax.Array]:
    """Scans `step(carry, chunk, *others)`, which is like `rule.advance`, for unscaled results.

    For n chunks, if those are many, the backward pass keeps a few times `sqrt(n)` states: the first
    of each group, and those within the group that it is at. The last group is filled up with
    zeros, for which `step` must change nothing.
    """

    def group(carry: Any, inputs: tuple[Any, ...]) -> tuple[Any, jax.Array]:
        own = jax.vmap(rule.prepare)(inputs[0])
        carry, (states, corrections) = lax.scan(lambda c, x: step(c, *x), carry, (own, *inputs[1:]))
        out = rule.dot(own.queries, states) + rule.dot(own.scores, corrections)
        return carry, out.swapaxes(2, 3)

    inputs, count = (chunks, *others), len(chunks.g)
    if count <= _MOST_KEPT_STATES:
        whole: tuple[Any, jax.Array] = jax.checkpoint(group)(carry, inputs)
        return whole
    size = math.isqrt(count)
    groups = ceil_div(count, size)

    def grouped(x: jax.Array) -> jax.Array:
        padding = [(0, groups * size - count)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(groups, size, *x.shape[1:])

    one = jax.checkpoint(group, prevent_cse=False)
    carry, out = lax.scan(one, carry, jax.tree.map(grouped, inputs))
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

    states, out = _scan(rule, rule.advance, states, jax.tree.map(cut, tokens))
    return live(lax.collapse(out.swapaxes(0, 1), 1, 3)[:, :length]), states


def ragged(
    rule: Rule, states: jax.Array, tokens: Tokens, starts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The same for sequences that lie end to end in one row."""
    tiles = Tiles.of(starts, tokens.g.shape[1], _CHUNK)

    def step(carry: Any, chunk: _Chunk, sequence: Any, starts_sequence: Any, is_live: Any) -> Any:
        state, after = carry
        state, kept = rule.advance(jnp.where(starts_sequence, states[sequence][None], state), chunk)
        # Each tile overwrites its sequence's entry. Idle ones write to a spare entry at the end.
        place = jnp.where(is_live, sequence, len(states))
        return (state, lax.dynamic_update_slice_in_dim(after, state, place, 0)), kept

    chunks = jax.tree.map(lambda x: tiles.cut(x[0])[:, None], tokens)
    first = states[:1], jnp.concatenate([states, states[:1]])
    marks = tiles.sequence, tiles.first == 0, tiles.length > 0
    (_, after), out = _scan(rule, step, first, chunks, *marks)
    return tiles.join(out[:, 0])[None], after[:-1]
