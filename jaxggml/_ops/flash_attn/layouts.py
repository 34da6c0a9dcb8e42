"""Restates attention over ragged tokens or over pages as a call that has neither."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core.checks import MAX_INDEX
from jaxggml._ops import sequences
from jaxggml._ops.flash_attn.declaration import Attention, Results
from jaxggml._ops.sequences import Tiles

Call = TypeVar("Call", bound=Attention)


def by_tiles(a: Call, compute: Callable[[Call, Tiles], Results]) -> Results:
    """Each tile of ragged tokens becomes a sequence, with the pages of the one that it is from."""
    assert a.query_starts is not None
    tokens = a.q.shape[1]
    if len(a.query_starts) == 1:
        zeros = jnp.zeros_like(a.q, a.dtype, shape=(*a.q.shape[:3], a.value_size))
        if not a.gives_logsumexp:
            return zeros, None
        sinks = -jnp.inf if a.sinks is None else a.sinks[None]
        return zeros, jnp.zeros_like(zeros[..., 0], jnp.float32) + sinks
    tiles = Tiles.of(a.query_starts, tokens, most_height=tokens)

    def of_sequences(numbers: jax.Array | None) -> jax.Array | None:
        return None if numbers is None else numbers.at[tiles.sequence].get(mode="clip")

    def of_tokens(term: jax.Array | None) -> jax.Array | None:
        if term is None or term.shape[2] == 1:
            return term
        return tiles.cut(term[0].swapaxes(0, 1)).swapaxes(1, 2)

    offsets, table = of_sequences(a.q_offsets), of_sequences(a.page_table)
    offsets = jnp.minimum(a.q_offset if offsets is None else offsets, MAX_INDEX - tokens)
    tiled = a.replace(
        q=tiles.cut(a.q[0]),
        page_table=sequences.whole_rows(tiles.sequence) if table is None else table,
        query_starts=None,
        q_offsets=offsets + tiles.first,
        q_lengths=tiles.length,
        kv_lengths=of_sequences(a.kv_lengths),
        mask=of_tokens(a.mask),
        bias=of_tokens(a.bias),
    )
    out, logsumexp = compute(tiled, tiles)
    if logsumexp is not None:
        # Padding sees nothing, like the queries past a row's length.
        unseeing = -jnp.inf if a.sinks is None else a.sinks.astype(jnp.float32)
        is_live = (tiles.targets < tiles.sources.size)[:, None]
        logsumexp = jnp.where(is_live, tiles.join(logsumexp), unseeing)[None]
    return tiles.join(out)[None], logsumexp


def without_pages(a: Call) -> Call:
    """With a copy of each sequence's pages. A mask hides those that do not exist."""
    if (table := a.page_table) is None:
        return a
    pages, size = a.k.shape[:2]

    def gathered(pool: jax.Array) -> jax.Array:
        if not pages:
            return jnp.zeros_like(pool, shape=(table.shape[0], a.capacity, *pool.shape[2:]))
        return lax.collapse(pool[table.clip(0, pages - 1)], 1, 3)

    exists = ((table >= 0) & (table < pages)).repeat(size, 1)[:, None, None]
    k, v = jax.tree.map(gathered, (a.k, a.v))
    return a.replace(k=k, v=v, page_table=None, mask=exists if a.mask is None else exists & a.mask)
