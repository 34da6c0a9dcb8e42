"""`mul_mat`: activations times quantized weights."""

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
from jaxggml._core.array import METHODS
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
from jaxggml._ops.mul_mat.operation import MulMat
from jaxggml._ops.mul_mat.operators import array_times_weights, weights_times_array
from jaxggml._ops.products.base import STATIC_KEYWORDS, as_glu, as_stacks
from jaxggml._ops.products.batches import check_shapes


@checked_once(*STATIC_KEYWORDS)
def mul_mat(
    w: Weights,
    x: ArrayLike,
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
    """`x @ w.T + bias`, or with a gate, `glu(x @ gate.T + gate_bias, x @ w.T + bias)`.

    Args:
        w: Weights `[N, K]` or `[*B, N, K]`, quantized or float.
        x: Activations `[..., K]`. Batched weights take `[*B', M, K]`, where each axis of B divides
            that of B', and consecutive batches share a matrix.
        bias: `[N]` or `[*B, N]`, added after the weights' scale.
        gate: Weights of `w`'s shape, in any format.
        gate_bias: The gate's bias.
        glu: "swiglu", "geglu", "geglu_erf", "geglu_quick", "reglu", "swiglu_oai" or "swiglu_clamp".
        glu_alpha: The sigmoid's slope in "swiglu_oai"; 1.702 by default.
        glu_limit: Where "swiglu_oai" (7 by default) and "swiglu_clamp" (required) clamp.
        precision: None allows rounding to 8-bit groups or 16-bit floats; "highest" allows none.
        preferred_element_type: The result's type; by default that of `x`.

    Returns:
        `[..., N]`.
    """
    up, checked_gate = as_stacks("mul_mat", w, bias, gate, gate_bias)
    x = checks.as_floats("mul_mat", "x", x)
    check_shapes("mul_mat", up.shape, x.shape)
    return MulMat(
        w=up,
        gate=checked_gate,
        x=x,
        glu=as_glu("mul_mat", gate is not None, glu, glu_alpha, glu_limit),
        exact=checks.is_exact("mul_mat", precision),
        dtype=checks.result_dtype("mul_mat", x, preferred_element_type),
    )()


METHODS["matmul"], METHODS["rmatmul"] = weights_times_array, array_times_weights
