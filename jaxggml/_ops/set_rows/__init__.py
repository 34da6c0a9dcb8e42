"""`set_rows`: encodes rows, and writes them in place."""

from __future__ import annotations

from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxggml._core import checks, stack
from jaxggml._core import derivatives as derivatives
from jaxggml._core import dispatch as dispatch
from jaxggml._core import native as native
from jaxggml._core import scales as scales
from jaxggml._core import symbolic as symbolic
from jaxggml._core.array import METHODS as METHODS
from jaxggml._core.array import QuantizedArray
from jaxggml._core.checks import MAX_INDEX as MAX_INDEX
from jaxggml._core.checks import PrecisionLike as PrecisionLike
from jaxggml._core.checks import Weights
from jaxggml._core.dispatch import Method as Method
from jaxggml._core.fields import BLOCKS as BLOCKS
from jaxggml._core.fields import BOOLS as BOOLS
from jaxggml._core.fields import FLOAT32S as FLOAT32S
from jaxggml._core.fields import FLOATS as FLOATS
from jaxggml._core.fields import INT32S as INT32S
from jaxggml._core.fields import Kind as Kind
from jaxggml._core.fields import Result as Result
from jaxggml._core.fields import operand as operand
from jaxggml._core.formats.decode import decode as decode
from jaxggml._core.formats.encode import E4M3_MAX as E4M3_MAX
from jaxggml._core.formats.encode import ENCODERS as ENCODERS
from jaxggml._core.formats.encode import encode as encode
from jaxggml._core.native import Target as Target
from jaxggml._core.operation import Operation as Operation
from jaxggml._core.qtype import CACHE_TYPES as CACHE_TYPES
from jaxggml._core.qtype import FLOAT_DTYPES as FLOAT_DTYPES
from jaxggml._core.qtype import QType as QType
from jaxggml._core.sharding.partition import Partitioned as Partitioned
from jaxggml._core.sharding.partition import whole as whole
from jaxggml._core.sharding.split import Split as Split
from jaxggml._core.stack import FLOAT32 as FLOAT32
from jaxggml._core.stack import DType as DType
from jaxggml._core.stack import Stack, Table
from jaxggml._core.symbolic import ceil_div as ceil_div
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
