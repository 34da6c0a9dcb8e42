"""The declaration of `ssm_conv`, and its form in plain JAX."""

from __future__ import annotations

from typing import Self

import jax
import jax.numpy as jnp

from jaxggml._core.fields import FLOATS, Result, operand
from jaxggml._core.native import Target
from jaxggml._ops import sequences
from jaxggml._ops.recurrent import Recurrent, Results


class SsmConv(Recurrent):
    name = "ssm_conv"

    x: jax.Array = operand(FLOATS, "rows T channels", activation=True)
    weight: jax.Array = operand(FLOATS, "channels taps")
    bias: jax.Array | None = operand(FLOATS, "channels", default=None)
    state: jax.Array = operand(FLOATS, "states history channels")
    silu: bool = False  # Only `fuse` sets this, for a kernel to apply it to the result.

    y = Result(FLOATS, "rows T channels")
    new_state = Result(FLOATS, updates="state")

    independent = "B channels"
    kernels = ("cpu", "cuda")

    def for_kernel(self, target: Target) -> Self | None:
        channels, taps = self.weight.shape
        fits_cuda = taps <= 4 and channels <= 1 << 22  # Its registers hold the taps.
        return self if target.platform == "cpu" or fits_cuda else None

    def plain(self) -> Results:
        (rows, tokens, _), history = self.x.shape, self.state.shape[1]
        counts, before = self.counts(rows, tokens), self.loaded(self.state)
        if 0 in (*self.x.shape, *counts.shape):
            return jnp.zeros_like(self.x, self.dtype), self.state
        x, steps = self.x.astype(jnp.float32), jnp.arange(history, dtype=jnp.int32)[None]
        if self.query_starts is None:
            is_live = (jnp.arange(tokens, dtype=jnp.int32)[None] < counts[:, None])[..., None]
            stream = jnp.concatenate([before, jnp.where(is_live, x, 0)], 1)
            y = jnp.where(is_live, self._convolved(stream), 0)
            after = jnp.take_along_axis(stream, (counts[:, None] + steps)[..., None], 1)
        else:
            # One stream, in which each sequence's state lies just before its tokens.
            sequence, place = sequences.places(self.query_starts, tokens)
            firsts = jnp.cumsum(counts + history, dtype=jnp.int32) - counts - history
            length = tokens + len(counts) * history
            windows = jnp.where(place >= 0, firsts[sequence] + place, length)
            stream = jnp.zeros_like(x, shape=(length, x.shape[2]))
            stream = stream.at[firsts[:, None] + steps].set(before)
            stream = stream.at[windows + history].set(x[0], mode="drop")
            y = self._convolved(stream[None]).at[:, windows].get(mode="fill", fill_value=0)
            after = stream[(firsts + counts)[:, None] + steps]
        return y.astype(self.dtype), self.stored(self.state, after, counts)

    def _convolved(self, stream: jax.Array) -> jax.Array:
        """Entry i of the result is for the W tokens from i on."""
        taps = self.weight.T.astype(jnp.float32)[:, None, None]
        count = stream.shape[1] - len(taps) + 1
        terms = [tap * stream[:, i : i + count] for i, tap in enumerate(taps)]
        if self.bias is not None:
            terms.append(self.bias.astype(jnp.float32)[None, None])
        total: jax.Array = sum(terms[1:], terms[0])
        return total
