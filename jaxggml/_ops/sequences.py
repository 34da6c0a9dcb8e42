"""Ragged tokens and page tables. ffi/core/sequences.h defines the same for the kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxggml._core import checks, symbolic
from jaxggml._core.symbolic import ceil_div


def on_host(*values: Any) -> bool:
    """Whether these can be checked without waiting for a device."""
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values))


def as_query_starts(op: str, starts: ArrayLike, tokens: int) -> jax.Array:
    array = checks.as_ids(op, starts, "query_starts")
    if array.ndim != 1 or array.shape[0] == 0:
        raise ValueError(f"{op}: query_starts must be [B + 1], got {array.shape}")
    if symbolic.is_symbolic(tokens) or symbolic.is_symbolic(array.shape[0]):
        raise ValueError(f"{op}: ragged tokens and query_starts cannot have symbolic sizes")
    if on_host(starts):
        bounds = np.asarray(starts)
        if bounds[0] < 0 or bounds[-1] > tokens or (bounds[1:] < bounds[:-1]).any():
            raise ValueError(
                f"{op}: query_starts must lie from 0 to the {tokens} tokens, and never decrease; "
                f"got {bounds}"
            )
    return array


def as_page_table(op: str, table: ArrayLike, sequences: int) -> jax.Array:
    array = checks.as_ids(op, table, "page_table")
    if array.ndim != 2 or array.shape[0] != sequences or symbolic.is_symbolic(array.shape[1]):
        raise ValueError(
            f"{op}: page_table must be [{sequences}, P], with a row for each sequence; "
            f"got {array.shape}"
        )
    return array


def as_lengths(
    op: str, name: str, lengths: ArrayLike | None, sequences: int, ragged: bool
) -> jax.Array | None:
    """How many of each row's tokens count."""
    if lengths is None:
        return None
    if ragged:
        raise ValueError(f"{op}: query_starts gives each sequence's length, so leave out {name}")
    return checks.per_sequence(op, name, lengths, sequences)


def bounds(starts: jax.Array, tokens: int) -> jax.Array:
    """`query_starts`, made to lie within the tokens and never to decrease."""
    return lax.cummax(starts.clip(0, tokens))


def places(starts: jax.Array, tokens: int) -> tuple[jax.Array, jax.Array]:
    """Each ragged token's sequence, and its place in that sequence. Padding has place -1."""
    starts, own = bounds(starts, tokens), jnp.arange(tokens, dtype=jnp.int32)
    sequence = _last_up_to(starts[:-1], own)
    is_live = (own >= starts[0]) & (own < starts[-1])
    return sequence, jnp.where(is_live, own - starts[sequence], -1)


def _last_up_to(firsts: jax.Array, numbers: jax.Array) -> jax.Array:
    """For each number, the last of the ascending `firsts` that is not above it, or else 0."""
    return jnp.searchsorted(firsts[1:], numbers, side="right", method="scan_unrolled").astype(
        jnp.int32
    )


class Tiles(NamedTuple):
    """Ragged tokens as rows of equal height, each of which has tokens of one sequence only.

    Attributes:
        sequence: Of each tile.
        first: The place of each tile's first token in its sequence.
        length: How many of each tile's tokens exist.
        sources: `[tiles, height]`, the number of each token. Padding has one past the last.
        targets: For each token, where it is among all tiles' tokens. Likewise.
    """

    sequence: jax.Array
    first: jax.Array
    length: jax.Array
    sources: jax.Array
    targets: jax.Array

    @classmethod
    def of(cls, starts: jax.Array, tokens: int, most_height: int) -> Tiles:
        """With the sequences' mean length as the height, padding at most doubles the tokens."""
        sequences = len(starts) - 1
        height = min(ceil_div(tokens, sequences), most_height)
        tiles = jnp.arange(tokens // height + sequences, dtype=jnp.int32)
        starts = bounds(starts, tokens)
        lengths = jnp.diff(starts)
        ends = jnp.cumsum(ceil_div(lengths, height), dtype=jnp.int32)  # type: ignore[arg-type]
        firsts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])
        sequence = _last_up_to(firsts, tiles)
        first = (tiles - firsts[sequence]) * height
        count = (lengths[sequence] - first).clip(0, height)
        steps = jnp.arange(height, dtype=jnp.int32)[None]
        sources = jnp.where(
            steps < count[:, None], (starts[sequence] + first)[:, None] + steps, tokens
        )
        own, place = places(starts, tokens)
        targets = jnp.where(place >= 0, firsts[own] * height + place, sources.size)
        return cls(sequence, first, count, sources, targets)

    def cut(self, x: jax.Array) -> jax.Array:
        """From `[tokens, ...]` to `[tiles, height, ...]`, padded with zeros."""
        return x.at[self.sources].get(mode="fill", fill_value=0)

    def join(self, x: jax.Array) -> jax.Array:
        return lax.collapse(x, 0, 2).at[self.targets].get(mode="fill", fill_value=0)


def whole_rows(sequences: jax.Array) -> jax.Array:
    """The page table of a cache without pages, in which each sequence's row is its only page."""
    return sequences[:, None]


def cells(
    table: jax.Array, cache_shape: tuple[int, ...], sequence: jax.Array, position: jax.Array
) -> jax.Array:
    """Where a cache `[pages, page_size, ...]` keeps each position, counted through all its pages.

    A position outside the table, or on a page whose id is out of range, gives -1.
    """
    pages, size = cache_shape[:2]
    if 0 in (table.size, pages, size):
        return jnp.full_like(sequence + position, -1)
    index = position // size
    page = table[sequence, index.clip(0, table.shape[1] - 1)]
    exists = (index >= 0) & (index < table.shape[1]) & (page >= 0) & (page < pages)
    return jnp.where(exists, page * size + position % size, -1)
