"""What `ssm_conv` and `gated_delta_net` share: sequences of tokens, each with a state."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxggml._core import checks, symbolic
from jaxggml._core.checks import MAX_INDEX
from jaxggml._core.fields import INT32S, operand
from jaxggml._core.operation import Operation
from jaxggml._core.stack import DType
from jaxggml._ops import sequences

Results = tuple[jax.Array, jax.Array]


class Recurrent(Operation[Results]):
    """Gives a result for each token, and the new `state`, whose first axis is labelled "states".

    The tokens' axes are "rows T". Ragged tokens lie in one row.
    """

    query_starts: jax.Array | None = operand(INT32S, "bounds", default=None)
    lengths: jax.Array | None = operand(INT32S, "B?", default=None)
    slots: jax.Array | None = operand(INT32S, "B", default=None)
    dtype: DType

    batch = ("B",)

    def synonyms(self) -> dict[str, str]:
        rows = {"rows": "B"} if self.query_starts is None else {}
        return rows | ({"states": "B"} if self.slots is None else {})

    def coupled(self) -> set[str]:
        # With slots, devices would write different parts of their copies of the state.
        return set() if self.query_starts is None and self.slots is None else {"B"}

    def local(self) -> Results:
        return self.bind()

    def counts(self, rows: int, tokens: int) -> jax.Array:
        """How many tokens each sequence has."""
        if self.query_starts is not None:
            return jnp.diff(sequences.bounds(self.query_starts, tokens))
        lengths = jnp.int32(tokens) if self.lengths is None else self.lengths.clip(0, tokens)
        return jnp.broadcast_to(lengths, (rows,))

    def loaded(self, state: jax.Array) -> jax.Array:
        """Each sequence's state, in float32."""
        if self.slots is not None and not state.size:
            state = jnp.zeros_like(state, shape=(len(self.slots), *state.shape[1:]))
        elif self.slots is not None:
            state = state.at[self.slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return state.astype(jnp.float32)

    def stored(self, state: jax.Array, new: jax.Array, counts: jax.Array) -> jax.Array:
        """`state` with the `new` state of each sequence that has tokens."""
        new = new.astype(state.dtype)
        if self.slots is None:
            return jnp.where(jnp.expand_dims(counts > 0, range(1, state.ndim)), new, state)
        slots = jnp.where(counts > 0, self.slots, -1)
        return state.at[slots].set(new, mode="drop", wrap_negative_indices=False)


def as_sequences(
    op: str,
    tokens: tuple[int, ...],
    states: int,
    lengths: ArrayLike | None,
    query_starts: ArrayLike | None,
    slots: ArrayLike | None,
) -> dict[str, Any]:
    """Those operands of a call, for tokens of shape `[B, T]` or, if ragged, `[tokens]`."""
    starts = None if query_starts is None else sequences.as_query_starts(op, query_starts, *tokens)
    count = tokens[0] if starts is None else len(starts) - 1
    if symbolic.is_symbolic(tokens[-1]) or symbolic.exceeds(math.prod(tokens), MAX_INDEX):
        raise ValueError(f"{op}: T must be static, and B * T below 2**31; got tokens {tokens}")
    counts = sequences.as_lengths(op, "lengths", lengths, count, ragged=starts is not None)
    ids = None if slots is None else checks.as_ids(op, slots, "slots")
    if ids is None and states != count:
        raise ValueError(f"{op}: there are {count} sequences but {states} states, and no slots")
    if ids is not None and ids.shape != (count,):
        raise ValueError(f"{op}: slots must be [{count}], one for each sequence; got {ids.shape}")
    if slots is not None and sequences.on_host(slots, lengths, query_starts):
        own = (
            np.diff(query_starts) if query_starts is not None else 1 if lengths is None else lengths
        )
        _check_distinct(op, np.asarray(slots)[np.broadcast_to(own, count) > 0], states)
    return {"query_starts": starts, "lengths": counts, "slots": ids}


def _check_distinct(op: str, slots: np.ndarray[Any, Any], states: int) -> None:
    ids, uses = np.unique(slots[(slots >= 0) & (slots < states)], return_counts=True)
    if (uses > 1).any():
        raise ValueError(f"{op}: several sequences would write slot {ids[uses > 1][0]}")


@functools.partial(jax.jit, inline=True)
def called(call: Recurrent) -> Results:
    """The results of a call whose tokens, if they are ragged, still lack their row."""
    if call.query_starts is None:
        return call()
    rows = {name: x[None] for name, own, x in call.given() if own.axes[0].label == "rows"}
    y, state = call.replace(**rows)()
    return y[0], state
