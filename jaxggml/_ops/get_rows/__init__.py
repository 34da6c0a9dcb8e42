"""`get_rows`: decodes the chosen rows only."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks
from jaxggml._core import derivatives as derivatives
from jaxggml._core import dispatch as dispatch
from jaxggml._core import native as native
from jaxggml._core import scales as scales
from jaxggml._core import stack as stack
from jaxggml._core import symbolic as symbolic
from jaxggml._core.array import METHODS as METHODS
from jaxggml._core.array import QuantizedArray as QuantizedArray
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
from jaxggml._core.stack import Stack
from jaxggml._core.stack import Table as Table
from jaxggml._core.symbolic import ceil_div as ceil_div
from jaxggml._ops.get_rows.operation import GetAlongAxis


def get_rows(
    w: Weights, ids: ArrayLike, *, axis: int | None = None, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """Decodes the entries `ids` of one axis of `w`, shaped as by `jnp.take`.

    Args:
        w: A table `[..., N, K]`.
        ids: Integers of any shape. One that is out of range, or negative, gives zeros.
        axis: Any axis but the last. Required if `w` has more than two.
        dtype: The result's type.
    """
    table = checks.as_weights("get_rows", "w", w)
    position = checks.row_axis("get_rows", table.shape, axis)
    dtype = checks.as_float_dtype("get_rows", dtype)
    chosen = checks.as_ids("get_rows", ids)
    return GetAlongAxis(w=Stack.of(table), ids=chosen, axis=position, dtype=dtype)()
