"""`mul_mat`: activations times quantized weights."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxggml._ops import product
from jaxggml._ops.glu import Glu
from jaxggml._ops.operands import Stack, Weights, as_floats
from jaxggml._ops.primitive import Kernels, Operation, map_batch, merge_batch, with_batch
from jaxggml._ops.product import Fused, Options, PrecisionLike

# The CUDA matvec reads the weights once per token. Past these counts, XLA's GEMM is faster.
_MATVEC_MAX_TOKENS = 12
_FLOAT_MATVEC_MAX_TOKENS = 2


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
    _check_shapes(fused.w.shape, x.shape)
    unit = Glu.parse("mul_mat", glu, alpha=glu_alpha, limit=glu_limit)
    options = product.parse_options("mul_mat", fused, x, unit, precision, preferred_element_type)
    y: jax.Array = _mul_mat(fused, x, options)
    return y


def _check_shapes(w: tuple[int, ...], x: tuple[int, ...]) -> None:
    if x[-1:] != w[-1:]:
        raise ValueError(f"mul_mat: the last axes must agree, got w of shape {w} and x of {x}")
    if len(w) > 2 and len(x) != len(w):
        raise ValueError(f"mul_mat: batched w of shape {w} needs x of the same rank, got {x}")
    if any(b_x % b_w if b_w else b_x for b_w, b_x in zip(w[:-2], x, strict=False)):
        raise ValueError(f"mul_mat: each batch axis of w {w} must divide that of x {x}")


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _mul_mat(fused: Fused, x: jax.Array, options: Options) -> jax.Array:
    *batch, n, k = fused.w.shape
    # Split each batch axis of x into (matrix, sharer), then bring the sharers beside the tokens.
    # That moves nothing unless an axis with sharers comes before one with several matrices.
    split = [d for b, size in zip(batch, x.shape, strict=False) for d in (b, size // max(b, 1))]
    split.append(math.prod(x.shape[len(batch) : -1]))
    matrices, sharers = range(0, len(split) - 1, 2), range(1, len(split) - 1, 2)
    order = [*matrices, *sharers, len(split) - 1, len(split)]
    grouped = x.reshape(*split, k).transpose(order)
    tokens = grouped.reshape(math.prod(batch), math.prod(grouped.shape[len(batch) : -1]), k)

    tokens, kernel_options = product.for_kernels(tokens, options)
    y = mul_mat_p(tokens, *fused.stacks(), options=kernel_options)
    y = y.reshape(*grouped.shape[:-1], n).transpose([order.index(i) for i in range(len(order))])
    return y.reshape(*x.shape[:-1], n).astype(options.dtype)


def _result(x: jax.Array, up: Stack, gate: Stack | None, options: Options) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*x.shape[:2], up.shape[1]), options.dtype)


def _native(
    kernels: Kernels, x: jax.Array, up: Stack, gate: Stack | None, options: Options
) -> jax.Array:
    most = _MATVEC_MAX_TOKENS if up.qtype.is_quantized else _FLOAT_MATVEC_MAX_TOKENS
    if kernels.platform == "cuda" and x.shape[1] > most:
        return product.dense_product(x, up, gate, options)
    result = _result(x, up, gate, options)
    return product.call_kernel(kernels, "mul_mat", result, [x], up, gate, options)


def _batch(size: int, batched: Any, x: jax.Array, *stacks: Any, options: Options) -> jax.Array:
    count, tokens, k = x.shape[-3:]
    if not any(jax.tree.leaves(batched[1:])):
        y = mul_mat_p(x.swapaxes(0, 1).reshape(count, size * tokens, k), *stacks, options=options)
        return y.reshape(count, size, tokens, y.shape[-1]).swapaxes(0, 1)
    if whole := product.batched_stacks(size, batched[1:], stacks):
        y = mul_mat_p(*merge_batch((with_batch(size, batched[0], x), *whole)), options=options)
        return y.reshape(size, count, *y.shape[1:])
    return map_batch(functools.partial(mul_mat_p, options=options), batched, (x, *stacks))


# Takes x `[G, M, K]` and stacks `[G, N, K]`, and gives `[G, M, N]`.
mul_mat_p = Operation(
    "mul_mat", result=_result, plain=product.dense_product, native=_native, batch=_batch
)
