"""`set_rows`: encodes rows, and writes them in place."""

from __future__ import annotations

from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxggml._core import checks, stack
from jaxggml._core.array import QuantizedArray
from jaxggml._core.checks import Weights
from jaxggml._core.stack import Stack, Table
from jaxggml._ops.quantize import check_writable
from jaxggml._ops.set_rows.operation import SetRows


@overload
def set_rows(
    w: QuantizedArray, ids: ArrayLike, rows: ArrayLike, *, axis: int | None = None
) -> QuantizedArray: ...
@overload
def set_rows(
    w: jax.Array | np.ndarray[Any, Any], ids: ArrayLike, rows: ArrayLike, *, axis: int | None = None
) -> jax.Array: ...
def set_rows(w: Weights, ids: ArrayLike, rows: ArrayLike, *, axis: int | None = None) -> Table:
    """`w` with the entries `ids` of one axis replaced by `rows`, encoded as `quantize` would.

    It writes in place under `jax.jit`, if `w` is donated or has no other use.

    Args:
        w: A table or a cache, in a type that `empty_cache` takes. Its scale stays as it is, and
            the blocks hold `rows / scale`.
        ids: `[n]`, or `[*w.shape[:axis], n]` to give each sequence its own. One that is out of
            range, or negative, writes nothing. Of equal ones, the last wins.
        rows: Floats of the shape of `w`, but with n entries along `axis`.
        axis: Any axis but the last. Required if `w` has more than two.
    """
    table = checks.as_weights("set_rows", "w", w)
    position = checks.row_axis("set_rows", table.shape, axis)
    if isinstance(table, QuantizedArray):
        check_writable("set_rows", table.shape, table.qtype)
    chosen, values = checks.as_ids("set_rows", ids), checks.as_floats("set_rows", "rows", rows)
    before, after = table.shape[:position], table.shape[position + 1 :]
    context = f"for axis {position} of w {table.shape}"
    if chosen.ndim == 0 or chosen.shape[:-1] not in ((), before):
        allowed = " or ".join({"[n]": 0, f"[{', '.join(map(str, (*before, 'n')))}]": 0})
        raise ValueError(f"set_rows: ids must be {allowed} {context}, got {chosen.shape}")
    if values.shape != (expected := (*before, chosen.shape[-1], *after)):
        raise ValueError(
            f"set_rows: rows must have shape {expected} {context} and ids {chosen.shape}, "
            f"got {values.shape}"
        )
    chosen = jnp.expand_dims(chosen, range(position + 1 - chosen.ndim))
    return stack.with_data(table, SetRows(ids=chosen, w=Stack.of(table), rows=values)())
