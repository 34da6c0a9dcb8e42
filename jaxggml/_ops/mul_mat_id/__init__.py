"""`mul_mat_id`: each token times the experts chosen for it."""

from __future__ import annotations

import jax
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
from jaxggml._core.checks import PrecisionLike, Weights
from jaxggml._core.dispatch import Method as Method
from jaxggml._core.eager import checked_once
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
from jaxggml._core.stack import Stack as Stack
from jaxggml._core.stack import Table as Table
from jaxggml._core.symbolic import ceil_div as ceil_div
from jaxggml._ops.mul_mat_id.operation import MulMatId
from jaxggml._ops.products.base import STATIC_KEYWORDS, as_glu, as_stacks


@checked_once(*STATIC_KEYWORDS)
def mul_mat_id(
    w: Weights,
    x: ArrayLike,
    ids: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    gate: Weights | None = None,
    gate_bias: ArrayLike | None = None,
    glu: str = "swiglu",
    glu_alpha: float | None = None,
    glu_limit: float | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """`mul_mat` of each token with each of its k experts. The keywords are those of `mul_mat`.

    Args:
        w: Experts `[E, N, K]`. Biases are `[E, N]`.
        x: Activations `[*T, K]` or `[*T, 1, K]`, shared by a token's experts, or `[*T, k, K]`.
        ids: The experts, `[*T, k]`. They may repeat. One outside `[0, E)` gives a row of zeros.

    Returns:
        `[*T, k, N]`.
    """
    op = "mul_mat_id"
    up, checked_gate = as_stacks(op, w, bias, gate, gate_bias)
    x, ids = checks.as_floats(op, "x", x), checks.as_ids(op, ids)
    _check_shapes(up.shape, x.shape, ids.shape)
    return MulMatId(
        w=up,
        gate=checked_gate,
        x=x if x.ndim > ids.ndim else x.reshape(*x.shape[:-1], 1, x.shape[-1]),
        ids=ids,
        glu=as_glu(op, gate is not None, glu, glu_alpha, glu_limit),
        exact=checks.is_exact(op, precision),
        dtype=checks.result_dtype(op, x, preferred_element_type),
    )()


def _check_shapes(w: tuple[int, ...], x: tuple[int, ...], ids: tuple[int, ...]) -> None:
    if len(w) != 3:
        raise ValueError(f"mul_mat_id: w must be [experts, N, K], got shape {w}")
    if not ids:
        raise ValueError("mul_mat_id: ids must be [*tokens, k], got a scalar")
    allowed = dict.fromkeys([(*ids[:-1], w[2]), (*ids[:-1], 1, w[2]), (*ids, w[2])])
    if x not in allowed:
        raise ValueError(
            f"mul_mat_id: for w of shape {w} and ids of {ids}, x must have shape "
            f"{' or '.join(map(str, allowed))}, got {x}"
        )
