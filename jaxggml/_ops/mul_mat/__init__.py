"""`mul_mat`: activations times quantized weights."""

from __future__ import annotations

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks
from jaxggml._core.array import METHODS
from jaxggml._core.checks import PrecisionLike, Weights
from jaxggml._core.eager import checked_once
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
