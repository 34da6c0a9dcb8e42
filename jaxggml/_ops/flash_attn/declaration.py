"""The operands of `flash_attn` and its derivatives. ffi/core/attention.h says what they mean."""

from __future__ import annotations

import math
from typing import Any

import jax

from jaxggml._core import symbolic
from jaxggml._core.checks import MAX_INDEX
from jaxggml._core.fields import BLOCKS, BOOLS, FLOATS, INT32S, operand
from jaxggml._core.operation import Operation
from jaxggml._core.stack import DType, Stack

ANY_DISTANCE = 2**32

Results = tuple[jax.Array, jax.Array | None]


class Attention(Operation[Any]):
    """Ragged tokens lie in one row of `q`. Without a page table, each sequence has one page."""

    q: jax.Array = operand(FLOATS, "rows T heads D", activation=True)
    k: Stack = operand(BLOCKS, "pages page kv_heads D", activation=True)
    # Without it, the values are the keys' first columns.
    v: Stack | None = operand(
        BLOCKS, "pages page kv_heads value_size", activation=True, default=None
    )
    page_table: jax.Array | None = operand(INT32S, "B P", indexes="pages", default=None)
    query_starts: jax.Array | None = operand(INT32S, "bounds", default=None)
    q_offsets: jax.Array | None = operand(INT32S, "B?", default=None)
    q_lengths: jax.Array | None = operand(INT32S, "B?", default=None)
    kv_lengths: jax.Array | None = operand(INT32S, "B?", default=None)
    mask: jax.Array | None = operand(BOOLS, "rows? heads? T? S?", default=None)
    bias: jax.Array | None = operand(FLOATS, "rows? heads? T? S?", default=None)
    sinks: jax.Array | None = operand(FLOATS, "rows? heads", default=None)
    value_size: int
    scale: float
    softcap: float
    max_bias: float
    q_offset: int  # Unless there are `q_offsets`.
    reach_back: int  # How far from its own position a query sees.
    reach_ahead: int
    exact: bool
    dtype: DType
    gives_logsumexp: bool
    hadamard_width: int  # Of the matrix that the values were multiplied by; 1 for none.

    independent = "B heads"
    split_like = {"kv_heads": "heads"}

    def synonyms(self) -> dict[str, str]:
        rows = {"rows": "B"} if self.query_starts is None else {}
        return rows | ({"pages": "B", "page": "S"} if self.page_table is None else {})

    def coupled(self) -> set[str]:
        heads = {"heads"} if self.max_bias else set()  # ALiBi's slopes follow from their number.
        return heads if self.query_starts is None else {"B", *heads}

    @property
    def capacity(self) -> int:
        """The positions that a sequence can have."""
        return self.k.shape[-3] * (1 if self.page_table is None else self.page_table.shape[-1])

    def batch_choices(self, size: int) -> tuple[str, ...]:
        sequences, tokens, heads, _ = self.q.shape[-4:]
        is_paged, has_many_caches = self.page_table is not None, len(self.k.shape) > 4
        counts = [sequences * tokens * heads]
        counts += [sequences * self.capacity] * (is_paged or has_many_caches)
        counts += [math.prod(self.k.shape[-4:-2])] * has_many_caches
        if any(symbolic.exceeds(size * count, MAX_INDEX) for count in counts):
            return ()
        choices = ("B", "B pages") if is_paged else ("B",)
        return choices if symbolic.is_symbolic(size) else ("heads", *choices)
