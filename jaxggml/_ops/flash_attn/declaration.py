"""The declaration of `flash_attn`. ffi/core/attention.h defines what it means for the kernels."""

from __future__ import annotations

import jax

from jaxggml._core import symbolic
from jaxggml._core.checks import MAX_INDEX
from jaxggml._core.fields import BLOCKS, BOOLS, FLOAT32S, FLOATS, INT32S, Result, operand
from jaxggml._core.operation import Operation
from jaxggml._core.stack import DType, Stack

ANY_DISTANCE = 2**32

Results = tuple[jax.Array, jax.Array | None]


class Attention(Operation[Results]):
    q: jax.Array = operand(FLOATS, "B T heads D", activation=True)
    k: Stack = operand(BLOCKS, "B S kv_heads D", activation=True)
    v: Stack = operand(BLOCKS, "B S kv_heads Dv", activation=True)
    q_offsets: jax.Array | None = operand(INT32S, "B?", default=None)
    q_lengths: jax.Array | None = operand(INT32S, "B?", default=None)
    kv_lengths: jax.Array | None = operand(INT32S, "B?", default=None)
    mask: jax.Array | None = operand(BOOLS, "B? heads? T? S?", default=None)
    bias: jax.Array | None = operand(FLOATS, "B? heads? T? S?", default=None)
    sinks: jax.Array | None = operand(FLOATS, "B? heads", default=None)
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

    out = Result(FLOATS, "B T heads Dv")
    logsumexp = Result(FLOAT32S, "B T heads", when="gives_logsumexp")

    independent = "B heads"
    split_like = {"kv_heads": "heads"}
    batch = ("heads", "B")
    kernels = ("cpu", "cuda")
    needs_workspace = True

    def coupled(self) -> set[str]:
        return {"heads"} if self.max_bias else set()  # ALiBi's slopes follow from their number.

    def batch_choices(self, size: int) -> tuple[str, ...]:
        sequences, tokens, heads, _ = self.q.shape[-4:]
        cells = self.k.shape[-3] if len(self.k.shape) > 4 else 0
        if symbolic.exceeds(size * sequences * max(tokens * heads, cells), MAX_INDEX):
            return ()
        return ("B",) if symbolic.is_symbolic(size) else self.batch

    def workspace_is_capped(self) -> bool:
        return True
