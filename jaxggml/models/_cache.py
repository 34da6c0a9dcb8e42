"""The keys and values that a decoder keeps between calls."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxggml import QuantizedArray


class LayerCache(NamedTuple):
    keys: QuantizedArray | jax.Array  # [B, capacity, kv_heads, head_size]
    values: QuantizedArray | jax.Array


class Cache(NamedTuple):
    """A pytree. `lengths` is `int32[B]`: how many tokens each sequence has been fed."""

    layers: tuple[LayerCache, ...]
    lengths: jax.Array

    @property
    def capacity(self) -> int:
        """How many tokens each sequence has room for."""
        return self.layers[0].keys.shape[1]


def grow(cache: Cache, capacity: int) -> Cache:
    """The same entries, with room for `capacity` tokens."""
    widths = ((0, 0), (0, capacity - cache.capacity), (0, 0), (0, 0))

    def pad(leaf: jax.Array) -> jax.Array:
        # An FP8 cache has a scale for each position, which the new ones must repeat.
        return jnp.pad(leaf, widths, mode="edge" if leaf.shape[-1] == 1 else "constant")

    return Cache(jax.tree.map(pad, cache.layers), cache.lengths)
