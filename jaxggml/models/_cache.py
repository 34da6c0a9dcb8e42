"""What a decoder keeps between calls."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxggml.models import _checks
from jaxggml.models.layers import CacheRequest, Decoder
from jaxggml.models.layers._states import Window, gather


class Cache(NamedTuple):
    """A pytree, with each layer's state. `lengths` is `int32[B]`: the tokens of each sequence."""

    layers: tuple[Any, ...]
    lengths: jax.Array

    @property
    def capacity(self) -> int:
        """How many tokens each sequence has room for."""
        return min(
            (state.capacity for state in self.layers if state is not None), default=2**31 - 1
        )

    def take(self, rows: ArrayLike) -> Cache:
        """A cache of the sequences `rows`, in that order. They may repeat, to fork a sequence.

        A row that does not exist is an error or, if it is traced, gives NaN logits.
        """
        rows, batch = _checks.integers("rows", rows), self.lengths.shape[0]
        if rows.ndim != 1 or rows.shape[0] == 0:
            raise ValueError(f"rows must be a list of one or more sequences, got {rows.shape}")
        exists = (rows >= 0) & (rows < batch)
        if (i := _first_false(exists)) is not None:
            raise ValueError(f"the cache has {batch} sequences, and no row {rows[i]}")
        taken: Cache = jax.tree.map(lambda leaf: gather(leaf, rows), self)
        return taken._replace(lengths=jnp.where(exists, taken.lengths, -1))

    def truncate(self, lengths: ArrayLike) -> Cache:
        """The cache as it was when its sequences had these `lengths`: a scalar or `[B]`.

        A length that it cannot go to is an error or, if it is traced, gives NaN logits.
        """
        wanted, before = _checks.integers("lengths", lengths), self.lengths
        if wanted.shape not in ((), before.shape):
            raise ValueError(
                f"lengths must be a scalar or {list(before.shape)}, got {wanted.shape}"
            )
        after = jnp.broadcast_to(wanted, before.shape)
        # Any sequence can start again, even one that has gone wrong.
        possible = (after == 0) | ((after > 0) & (after <= before))
        if (i := _first_false(possible)) is not None:
            raise ValueError(
                f"sequence {i} has {before[i]} tokens, and cannot be cut to {after[i]}"
            )
        layers = []
        for state in self.layers:
            if state is not None:
                state, is_lost = state.truncated(before, after)
                if (i := _first_false(~is_lost)) is not None:
                    raise ValueError(
                        f"sequence {i} cannot go back from {before[i]} tokens to {after[i]}: "
                        + _why_lost(state)
                    )
                possible &= ~is_lost
            layers.append(state)
        return Cache(tuple(layers), jnp.where(possible, after, -1))


jax.export.register_namedtuple_serialization(Cache, serialized_name="jaxggml.Cache")


def _first_false(flags: jax.Array) -> int | None:
    """None too if they are traced."""
    if isinstance(flags, jax.core.Tracer) or (known := np.asarray(flags)).all():
        return None
    return int(known.argmin())


def _why_lost(state: Any) -> str:
    if isinstance(state, Window):
        return "a windowed layer has dropped those tokens; make the cache with full=True"
    return "a recurrent state can only go back to 0; keep a copy from cache.take instead"


def empty(decoder: Decoder, request: CacheRequest) -> Cache:
    return Cache(tuple(layer.empty_state(request) for layer in decoder.layers), request._lengths())
