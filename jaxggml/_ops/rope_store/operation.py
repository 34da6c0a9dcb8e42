"""The declaration of `rope_store`, and its form in plain JAX."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxggml._core.fields import BLOCKS, FLOAT32S, FLOATS, INT32S, Result, operand
from jaxggml._core.operation import Operation
from jaxggml._core.sharding.split import Split
from jaxggml._core.stack import FLOAT32, DType, Stack, kernel_dtype
from jaxggml._ops import sequences
from jaxggml._ops.hadamard import transform
from jaxggml._ops.rms_norm.operation import RmsNorm, normalize
from jaxggml._ops.rope.operation import Rope, rotate
from jaxggml._ops.set_rows.operation import SetRows

Results = tuple[jax.Array, jax.Array, jax.Array | None]


class RopeStore(Operation[Results]):
    """Gives the new queries, and the new blocks of the caches.

    Ragged tokens lie in one row. Without a page table, each sequence has one page.
    """

    name = "rope_store"

    q: jax.Array = operand(FLOATS, "rows T heads D", activation=True)
    k: jax.Array = operand(FLOATS, "rows T kv_heads D", activation=True)
    v: jax.Array | None = operand(FLOATS, "rows T kv_heads Dv", activation=True, default=None)
    keys: Stack = operand(BLOCKS, "pages key_positions kv_heads D")
    values: Stack | None = operand(BLOCKS, "pages value_positions kv_heads Dv", default=None)
    cos: jax.Array = operand(FLOAT32S, "rows? T pairs")
    sin: jax.Array = operand(FLOAT32S, "rows? T pairs")
    offset: jax.Array = operand(INT32S, "B?")
    lengths: jax.Array | None = operand(INT32S, "B?", default=None)
    page_table: jax.Array | None = operand(INT32S, "B P", default=None)
    query_starts: jax.Array | None = operand(INT32S, "bounds", default=None)
    q_norm: jax.Array | None = operand(FLOAT32S, "D", default=None)
    k_norm: jax.Array | None = operand(FLOAT32S, "D", default=None)
    v_norm: jax.Array | None = operand(FLOAT32S, "Dv", default=None)  # Only `fuse` sets it.
    interleaved: bool
    start: int
    epsilon: float
    k_hadamard: int  # The width of the Hadamard matrix, or 1 for none.
    v_hadamard: int

    new_q = Result(FLOATS, "rows T heads D", dtype="q")
    new_keys = Result(BLOCKS, updates="keys")
    new_values = Result(BLOCKS, updates="values", when="values")

    independent = "B heads"
    split_like = {"kv_heads": "heads"}
    batch = ("B",)
    kernels = ("cpu", "cuda")
    largest = {"D": 1024, "Dv": 1024}  # A warp keeps a head in shared memory.

    def synonyms(self) -> dict[str, str]:
        rows = {"rows": "B"} if self.query_starts is None else {}
        return rows | ({"pages": "B"} if self.page_table is None else {})

    def coupled(self) -> set[str]:
        # With pages, devices would write different parts of their copies of the pool.
        return set() if self.query_starts is None and self.page_table is None else {"B"}

    def local(self) -> Results:
        cos, sin = jnp.broadcast_arrays(self.cos, self.sin)
        return self.replace(cos=cos, sin=sin).bind()

    def on_device(self, split: Split) -> Results:
        if split.axes("heads") == split.axes("kv_heads"):
            return self.alone()
        # Each device has the one cache head, and JAX knows the copies equal only if q stays out.
        unused = dict.fromkeys(("v", "values", "lengths", "page_table", "query_starts"))
        q, _, _ = self.replace(keys=Stack.of(self.k), offset=self.offset[:1], **unused).alone()
        return q, *self.replace(q=self.k).alone()[1:]

    def plain(self) -> Results:
        return self._stored(self._rotated(self.q, self.q_norm), self._rotated(self.k, self.k_norm))

    def differentiable(self) -> Results:
        """With `rms_norm` and `rope` as operations, whose derivatives have kernels."""
        if self.k_hadamard > 1:
            return self.plain()

        def rotated(x: jax.Array, gain: jax.Array | None, dtype: DType) -> jax.Array:
            if gain is not None:
                x = RmsNorm(x=x, gain=gain, epsilon=self.epsilon, dtype=FLOAT32).local()
            turn: Any = {n: getattr(self, n) for n in ("cos", "sin", "interleaved", "start")}
            return Rope(x=x, **turn, dtype=dtype).bind()

        q = rotated(self.q, self.q_norm, self.q.dtype)
        return self._stored(q, rotated(self.k, self.k_norm, kernel_dtype(self.keys.data.dtype)))

    def _stored(self, q: jax.Array, k: jax.Array) -> Results:
        keys, values = self._written(self.keys, k, self.k_hadamard), None
        if self.v is not None and self.values is not None:
            values = self._written(self.values, transform(self.v, self.v_hadamard), self.v_hadamard)
        return q.astype(self.q.dtype), keys, values

    def _rotated(self, x: jax.Array, gain: jax.Array | None) -> jax.Array:
        x = x if gain is None else normalize(x, gain, self.epsilon)
        return transform(
            rotate(x, self.cos, self.sin, self.interleaved, self.start), self.k_hadamard
        )

    def _written(self, cache: Stack, new: jax.Array, hadamard_width: int) -> jax.Array:
        (rows, tokens), table = new.shape[:2], self.page_table
        if 0 in (new.size, self.offset.size, cache.data.size):
            return cache.data
        if self.query_starts is None:
            sequence, place = (
                jax.lax.broadcasted_iota(jnp.int32, (rows, tokens), i) for i in (0, 1)
            )
        else:
            sequence, place = (x[None] for x in sequences.places(self.query_starts, tokens))
        if self.lengths is not None:
            place = jnp.where(place < self.lengths[:, None], place, -1)
        # A sum that overflows is negative, so it is dropped too.
        ids = jnp.where(place >= 0, self.offset.at[sequence].get(mode="clip") + place, -1)
        write = functools.partial(SetRows, fitted=hadamard_width > 1)
        if table is None and self.query_starts is None:
            return write(ids=ids, w=cache, rows=new, distinct=True).bind()
        if table is None:
            table = sequences.whole_rows(jnp.arange(cache.shape[0], dtype=jnp.int32))
        cells = sequences.cells(table, cache.shape, sequence, ids).ravel()
        pool = write(ids=cells, w=cache.folded(), rows=jax.lax.collapse(new, 0, 2)).bind()
        return pool.reshape(cache.data.shape)
