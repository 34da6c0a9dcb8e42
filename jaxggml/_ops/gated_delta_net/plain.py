"""`gated_delta_net` in plain JAX, a chunk of tokens at a time. JAX differentiates this form.

Within a chunk, token i adds `outer(k[i], d[i])` to the state. Its correction `d[i]` depends on the
chunk's first state and on the earlier corrections, which makes a triangular system for all of them.
The backward pass keeps one state for each chunk, and computes the rest again.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core.symbolic import ceil_div
from jaxggml._ops.sequences import Tiles

_CHUNK = 64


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

    step = jax.checkpoint(rule.advance, prevent_cse=False)
    states, out = lax.scan(step, states, jax.tree.map(cut, tokens))
    return live(lax.collapse(out.swapaxes(0, 1), 1, 3)[:, :length]), states


def ragged(
    rule: Rule, states: jax.Array, tokens: Tokens, starts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The same for sequences that lie end to end in one row."""
    tiles = Tiles.of(starts, tokens.g.shape[1], _CHUNK)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(state: jax.Array, inputs: tuple[Tokens, jax.Array, jax.Array]) -> Any:
        chunk, starts_sequence, first_state = inputs
        state, out = rule.advance(jnp.where(starts_sequence, first_state[None], state), chunk)
        return state, (state[0], out[0])

    chunks = jax.tree.map(lambda x: tiles.cut(x[0])[:, None], tokens)
    inputs = chunks, tiles.first == 0, states[tiles.sequence]
    after, out = lax.scan(step, states[:1], inputs)[1]
    return tiles.join(out)[None], after[tiles.last]
