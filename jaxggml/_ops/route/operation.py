"""The declaration of `route`, its form in plain JAX and its derivative."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core import derivatives
from jaxggml._core.checks import MAX_INDEX
from jaxggml._core.fields import BOOLS, FLOATS, INT32S, Result, operand
from jaxggml._core.operation import Operation
from jaxggml._core.stack import DType

Routes = tuple[jax.Array, jax.Array]

_LOWEST_KEY = -(2**31)


class Route(Operation[Routes]):
    name = "route"

    logits: jax.Array = operand(FLOATS, "*T E", activation=True)
    bias: jax.Array | None = operand(FLOATS, "E", default=None)
    # Only `fuse` sets this, for a kernel to give ids of -1 where it is false.
    real: jax.Array | None = operand(BOOLS, "*T", default=None, activation=True)
    used: int
    sigmoid: bool
    normalize: bool
    groups: int
    top_groups: int
    group_top: int
    scale: float
    dtype: DType

    weights = Result(FLOATS, "*T used")
    ids = Result(INT32S, "*T used")

    independent = "T"
    batch = ("T",)
    kernels = ("cpu", "cuda")
    largest = {"E": 4096}  # Their keys fit the shared memory that every kernel may have.

    def plain(self) -> Routes:
        logits = self.logits.astype(jnp.float32)
        merits = self._scores() if self.bias is None else self._scores() + self.bias
        # Logits still differ where their scores have rounded to 0 or 1.
        keys = _keys(logits if self.bias is None else merits)
        if self.top_groups < self.groups:
            keys = jnp.where(self._in_best_groups(merits), keys, _LOWEST_KEY)
        ids = lax.top_k(keys, self.used)[1]
        return self._weights_of(ids), ids

    def jvp(self, tangents: Any) -> tuple[Any, Any]:
        # The kernel's own ids, since another form might break a near tie differently.
        weights, ids = self.bind()
        _, slopes = derivatives.push(lambda call: call._weights_of(ids), [self], [tangents])
        return (weights, ids), (slopes, None)

    def _scores(self) -> jax.Array:
        logits = self.logits.astype(jnp.float32)
        return jax.nn.sigmoid(logits) if self.sigmoid else jax.nn.softmax(logits)

    def _in_best_groups(self, merits: jax.Array) -> jax.Array:
        size = merits.shape[1] // self.groups
        grouped = merits.reshape(merits.shape[0], self.groups, size)
        best = lax.top_k(_keys(grouped), min(self.group_top, size))[1]
        chosen = lax.top_k(_keys(jnp.take_along_axis(grouped, best, 2).sum(2)), self.top_groups)[1]
        return (chosen[..., None] == jnp.arange(self.groups)).any(1).repeat(size, 1)

    def _weights_of(self, ids: jax.Array) -> jax.Array:
        def chosen(values: jax.Array) -> jax.Array:
            # Unlike a gather's, the gradient of this is no scatter, and so joins its neighbours.
            is_chosen = ids[..., None] == jnp.arange(values.shape[1], dtype=jnp.int32)[None, None]
            return jnp.where(is_chosen, values[:, None], 0).sum(2)

        weights = chosen(self._scores())
        if self.normalize and self.sigmoid:
            weights /= weights.sum(1, keepdims=True) + 1e-20
        elif self.normalize:
            weights = jax.nn.softmax(chosen(self.logits.astype(jnp.float32)))
        return (self.scale * weights).astype(self.dtype)


def _keys(values: jax.Array) -> jax.Array:
    """Integers in the order of the floats. Both zeros tie, and a NaN is best, so that it shows."""
    magnitude = lax.bitcast_convert_type(values, jnp.int32) & MAX_INDEX
    keys = jnp.where(jnp.signbit(values), -magnitude, magnitude)
    return jnp.where(jnp.isnan(values), MAX_INDEX, keys)
