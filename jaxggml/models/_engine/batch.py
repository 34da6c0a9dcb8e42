"""One step's sequences, packed into three arrays of a bucket's shape."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml.models._engine.buckets import Shape
from jaxggml.models._engine.request import PAGE, Chunk
from jaxggml.models.layers._step import Paging

_NO_SEAT = 2**30  # What is written there is dropped.


class Layout(NamedTuple):
    starts: jax.Array  # These two are for each sequence,
    counts: jax.Array
    seats: jax.Array  # and these two for each token.
    real: jax.Array
    paging: Paging

    def after(self, steps: jax.Array) -> Layout:
        """So many steps of decoding later."""
        paging = self.paging._replace(positions=self.paging.positions + steps)
        return self._replace(starts=self.starts + steps, paging=paging)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    # `[S, 1]`, or `[1, N]` with one sequence's tokens after another's.
    tokens: Any
    # `[S, ...]`: the first position, the number of tokens, the seat, the slot, and the page tables.
    sequences: Any
    # `[R, ...]`, for each sample: its token's index, seat and position, what it is forced to be or
    # -1, and the `Settings`.
    rows: Any
    windows: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def pack(cls, chunks: Sequence[Chunk], shape: Shape, width: int) -> Batch:
        windows, pages = tuple(chunks[0].request.tables), width // PAGE
        tokens = np.zeros(shape.cost, np.int32)
        sequences = np.full((shape.sequences, 4 + len(windows) * pages), -1, np.int32)
        rows = np.zeros((shape.rows, 4 + len(chunks[0].request.settings)), np.int32)
        sequences[:, :3], rows[:, 1] = (0, 0, _NO_SEAT), _NO_SEAT
        end = row = 0
        for sequence, (request, start, own, samples, forced, _) in zip(
            sequences, chunks, strict=False
        ):
            tokens[end : (end := end + len(own))] = own
            sequence[:4] = start, len(own), request.seat, request.slots[0] if request.slots else -1
            for i, table in enumerate(request.tables.values()):
                sequence[4 + i * pages :][: len(table)] = table
            for back in range(-samples, 0):
                place = end + back, request.seat, start + len(own) + back
                rows[row, :4] = *place, forced[back] if forced else -1
                rows[row, 4:] = request.settings
                row += 1
        return cls(tokens[None] if shape.tokens else tokens[:, None], sequences, rows, windows)

    def layout(self) -> Layout:
        starts, counts, seats, slots = self.sequences[:, :4].T
        tables = jnp.split(self.sequences[:, 4:], len(self.windows), axis=1)
        index, query_starts = jnp.arange(self.tokens.shape[1], dtype=jnp.int32)[None], None
        owners = jnp.arange(len(starts), dtype=jnp.int32)[:, None]
        if len(self.tokens) < len(starts):
            query_starts = jnp.cumulative_sum(counts, dtype=jnp.int32, include_initial=True)
            owners = (index[..., None] >= query_starts[None, None, 1:-1]).sum(-1, dtype=jnp.int32)
            index -= query_starts[owners]
        real = index < counts[owners]
        by_window = dict(zip(self.windows, tables, strict=True))
        paging = Paging(by_window, slots, starts[owners] + index, query_starts)
        return Layout(starts, counts, jnp.where(real, seats[owners], _NO_SEAT), real, paging)
