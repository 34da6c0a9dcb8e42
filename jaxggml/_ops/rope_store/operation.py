"""The declaration of `rope_store`, and its form in plain JAX."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxggml._core.fields import BLOCKS, FLOAT32S, FLOATS, INT32S, Result, operand
from jaxggml._core.operation import Operation
from jaxggml._core.sharding.split import Split
from jaxggml._core.stack import Stack
from jaxggml._ops.hadamard import transform
from jaxggml._ops.rms_norm.operation import normalize
from jaxggml._ops.set_rows.operation import SetRows

Results = tuple[jax.Array, jax.Array, jax.Array]


class RopeStore(Operation[Results]):
    """Gives the new queries, and the new blocks of both caches."""

    name = "rope_store"

    q: jax.Array = operand(FLOATS, "B T heads D", activation=True)
    k: jax.Array = operand(FLOATS, "B T kv_heads D", activation=True)
    v: jax.Array = operand(FLOATS, "B T kv_heads Dv", activation=True)
    keys: Stack = operand(BLOCKS, "B key_positions kv_heads D")
    values: Stack = operand(BLOCKS, "B value_positions kv_heads Dv")
    cos: jax.Array = operand(FLOAT32S, "B? T pairs")
    sin: jax.Array = operand(FLOAT32S, "B? T pairs")
    offset: jax.Array = operand(INT32S, "B?")
    lengths: jax.Array = operand(INT32S, "B?")
    q_norm: jax.Array | None = operand(FLOAT32S, "D", default=None)
    k_norm: jax.Array | None = operand(FLOAT32S, "D", default=None)
    interleaved: bool
    epsilon: float
    k_hadamard: int  # The width of the Hadamard matrix, or 1 for none.
    v_hadamard: int

    new_q = Result(FLOATS, "B T heads D", dtype="q")
    new_keys = Result(BLOCKS, updates="keys")
    new_values = Result(BLOCKS, updates="values")

    independent = "B heads"
    split_like = {"kv_heads": "heads"}
    batch = ("B",)
    kernels = ("cpu", "cuda")
    largest = {"D": 1024, "Dv": 1024}  # A warp keeps a head in shared memory.

    def local(self) -> Results:
        cos, sin = jnp.broadcast_arrays(self.cos, self.sin)
        return self.replace(cos=cos, sin=sin).bind()

    def on_device(self, split: Split) -> Results:
        if split.axes("heads") == split.axes("kv_heads"):
            return self.alone()
        # Each device has the one cache head, and JAX knows the copies equal only if q stays out.
        q, _, _ = self.replace(keys=Stack.of(self.k), values=Stack.of(self.v)).alone()
        return q, *self.replace(q=self.k).alone()[1:]

    def plain(self) -> Results:
        steps = jnp.arange(self.q.shape[1], dtype=jnp.int32)[None]
        # A sum that overflows is negative, so it is dropped too.
        positions = jnp.where(steps < self.lengths[:, None], self.offset[:, None] + steps, -1)
        ids = jnp.broadcast_to(positions, self.q.shape[:2])
        k, v = self._rotated(self.k, self.k_norm), transform(self.v, self.v_hadamard)
        return (
            self._rotated(self.q, self.q_norm).astype(self.q.dtype),
            SetRows(ids=ids, w=self.keys, rows=k, fitted=self.k_hadamard > 1).bind(),
            SetRows(ids=ids, w=self.values, rows=v, fitted=self.v_hadamard > 1).bind(),
        )

    def _rotated(self, x: jax.Array, gain: jax.Array | None) -> jax.Array:
        cos, sin, pairs = self.cos[:, :, None], self.sin[:, :, None], self.cos.shape[2]
        x = x.astype(jnp.float32) if gain is None else normalize(x, gain, self.epsilon)
        turning, rest = jnp.split(x, [2 * pairs], axis=-1)
        if self.interleaved:
            a, b, axis = turning[..., 0::2], turning[..., 1::2], -1
        else:
            a, b, axis = turning[..., :pairs], turning[..., pairs:], -2
        turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis).reshape(turning.shape)
        return transform(jnp.concatenate([turned, rest], -1), self.k_hadamard)
