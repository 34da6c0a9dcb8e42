"""The declaration of `gated_delta_net`."""

from __future__ import annotations

from typing import Self

import jax
import jax.numpy as jnp

from jaxggml._core.fields import FLOAT32S, FLOATS, Result, operand
from jaxggml._core.native import Target
from jaxggml._core.sharding.split import Split
from jaxggml._ops.gated_delta_net import plain
from jaxggml._ops.recurrent import Recurrent, Results


class GatedDeltaNet(Recurrent):
    name = "gated_delta_net"

    # `fuse` alone may leave out these three, for `qkv`.
    q: jax.Array = operand(FLOATS, "rows T key_heads Dk", activation=True, default=None)
    k: jax.Array = operand(FLOATS, "rows T key_heads Dk", activation=True, default=None)
    v: jax.Array = operand(FLOATS, "rows T heads Dv", activation=True, default=None)
    g: jax.Array = operand(FLOATS, "rows T heads", activation=True)
    beta: jax.Array = operand(FLOATS, "rows T heads", activation=True)
    state: jax.Array = operand(FLOAT32S, "states heads Dk Dv")
    scale: float
    tiled_heads: bool
    exact: bool
    # Only `fuse` sets the rest: for a kernel to read each token's q, k and v side by side, as
    # `ssm_conv` leaves them, and to apply `rms_norm` to the heads of q and k.
    qkv: jax.Array | None = operand(FLOATS, "rows T channels", activation=True, default=None)
    q_gain: jax.Array | None = operand(FLOATS, "Dk", default=None)
    k_gain: jax.Array | None = operand(FLOATS, "Dk", default=None)
    q_epsilon: float = 0.0
    k_epsilon: float = 0.0
    # With these, the gates are `g_gain * softplus(g)` and `sigmoid(beta)`.
    g_gain: jax.Array | None = operand(FLOATS, "heads", default=None)
    beta_is_logit: bool = False

    out = Result(FLOATS, "rows T heads Dv")
    new_state = Result(FLOAT32S, updates="state")

    independent = "B heads"
    split_like = {"key_heads": "heads"}
    kernels = ("cpu", "cuda")
    needs_workspace = True

    def coupled(self) -> set[str]:
        # Neighbouring value heads then have different key heads, so each device may need them all.
        return super().coupled() | ({"key_heads"} if self.tiled_heads else set())

    def on_device(self, split: Split) -> Results:
        heads, key_heads = self.v.shape[2], self.q.shape[2]
        if not self.tiled_heads or heads % key_heads == 0:
            return self.alone()
        first = -split.own_ids(jnp.int32(0), "heads", heads)
        chosen = (first + jnp.arange(heads, dtype=jnp.int32)) % key_heads
        return self.replace(q=self.q[:, :, chosen], k=self.k[:, :, chosen]).alone()

    def for_kernel(self, target: Target) -> Self | None:
        rows, columns = self.state.shape[2:]
        fits_cuda = rows <= 256 and columns % 4 == 0  # A warp's registers hold all the rows.
        return self if target.platform == "cpu" or fits_cuda else None

    def plain(self) -> Results:
        counts = self.counts(*self.g.shape[:2])
        if 0 in (*self.q.shape, *self.v.shape, *counts.shape):
            return jnp.zeros_like(self.v, self.dtype), self.state
        tokens = plain.Tokens(self.q, self.k, self.v, self.g, self.beta)
        rule, before = plain.Rule(self.tiled_heads, self.exact), self.loaded(self.state)
        if self.query_starts is None:
            out, after = plain.by_rows(rule, before, tokens, counts)
        else:
            out, after = plain.ragged(rule, before, tokens, self.query_starts)
        return (self.scale * out).astype(self.dtype), self.stored(self.state, after, counts)
