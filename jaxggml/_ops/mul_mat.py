"""`mul_mat`: activations times quantized weights."""

from __future__ import annotations

import functools
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxggml._ops import batches, dispatch, product
from jaxggml._ops.dispatch import Method
from jaxggml._ops.glu import Glu
from jaxggml._ops.operands import Stack, Weights, as_floats
from jaxggml._ops.primitive import Kernels, Operation
from jaxggml._ops.product import Fused, Options, PrecisionLike
from jaxggml._sharding import rules, sharded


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
    fused, x = Fused.parse("mul_mat", w, bias, gate, gate_bias), as_floats("mul_mat", "x", x)
    batches.check_shapes("mul_mat", fused.w.shape, x.shape)
    unit = Glu.parse("mul_mat", glu, alpha=glu_alpha, limit=glu_limit)
    options = product.parse_options("mul_mat", fused, x, unit, precision, preferred_element_type)
    y: jax.Array = _mul_mat(fused, x, options)
    return y


@functools.partial(jax.jit, static_argnums=2, inline=True)
@sharded(rules.mul_mat)
def _mul_mat(fused: Fused, x: jax.Array, options: Options) -> jax.Array:
    x, kernel_options = product.for_kernels(x, options)

    def multiply(tokens: jax.Array) -> jax.Array:
        return mul_mat_p(tokens, *fused.stacks(), options=kernel_options)

    return batches.by_matrix(multiply, fused.w.shape, (x,)).astype(options.dtype)


def _result(x: jax.Array, up: Stack, gate: Stack | None, options: Options) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*x.shape[:2], up.shape[1]), options.dtype)


def _native(
    kernels: Kernels, x: jax.Array, up: Stack, gate: Stack | None, options: Options
) -> jax.Array:
    method = Method.MATVEC  # On CPU the handler chooses its kernel.
    if kernels.platform == "cuda":
        method = dispatch.method(kernels.path, x.shape[1], up, options.exact)
    if method is Method.DENSE:
        return product.dense_product(x, up, gate, options)
    result, tensor_cores = _result(x, up, gate, options), method is Method.TENSOR_CORES
    return product.call_kernel(
        kernels, "mul_mat", result, [x], up, gate, options, tensor_cores=tensor_cores
    )


def _batch(size: int, batched: Any, x: jax.Array, *stacks: Any, options: Options) -> jax.Array:
    return batches.mapped(functools.partial(mul_mat_p, options=options), size, batched, x, stacks)


# Takes x `[G, M, K]` and stacks `[G, N, K]`, and gives `[G, M, N]`.
mul_mat_p = Operation(
    "mul_mat", result=_result, plain=product.dense_product, native=_native, batch=_batch
)
