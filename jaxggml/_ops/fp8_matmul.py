"""`fp8_matmul`: FP8 activations times FP8 weights."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxggml import _native
from jaxggml._array import QuantizedArray
from jaxggml._formats.encode import E4M3_MAX
from jaxggml._ops import batches, operands, product
from jaxggml._ops.glu import Glu
from jaxggml._ops.mul_mat import mul_mat_p
from jaxggml._ops.operands import Stack, Weights
from jaxggml._ops.primitive import Kernels, Operation, with_batch
from jaxggml._ops.product import Fused, Options, PrecisionLike
from jaxggml._qtype import QType
from jaxggml._sharding import rules, sharded

_OP = "fp8_matmul"
_E4M3 = jnp.float8_e4m3fn


def fp8_matmul(
    w: Weights,
    x: ArrayLike,
    w_scale: ArrayLike | None = None,
    x_scale: ArrayLike | str | None = None,
    *,
    bias: ArrayLike | None = None,
    gate: Weights | None = None,
    gate_scale: ArrayLike | None = None,
    gate_bias: ArrayLike | None = None,
    glu: str = "swiglu",
    glu_alpha: float | None = None,
    glu_limit: float | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """`mul_mat` with the activations rounded to FP8. Shapes and other keywords are `mul_mat`'s.

    Args:
        w: An F8_E4M3 `QuantizedArray`, or a `float8_e4m3fn` array. So is `gate`.
        x: Floats, or a `float8_e4m3fn` array that stands for `x * x_scale`.
        w_scale: For weights without a scale: a scalar, or one per matrix, per row (`[*B, N, 1]`)
            or per 128x128 tile. `gate_scale` is the gate's.
        x_scale: Floats become `fp8(x / x_scale) * x_scale`. "token" (the default) takes each
            token's peak to the largest FP8 value, and "tensor" the peak of all tokens. A given
            scale, a scalar or one per token (`[..., 1]`), saturates what passes 448 times itself.
        precision: "highest" leaves the activations unrounded, though a given scale still saturates.
        preferred_element_type: The result's type; by default that of `x`, or bfloat16 for FP8.
    """
    if gate is None and gate_scale is not None:
        raise ValueError(f"{_OP}: gate_scale needs a gate")
    scaled_gate = None if gate is None else _as_fp8("gate", gate, gate_scale)
    fused = Fused.parse(_OP, _as_fp8("w", w, w_scale), bias, scaled_gate, gate_bias)
    x = operands.as_floats(_OP, "x", x)
    batches.check_shapes(_OP, fused.w.shape, x.shape)
    if preferred_element_type is None and x.dtype.itemsize == 1:
        preferred_element_type = jnp.bfloat16
    unit = Glu.parse(_OP, glu, alpha=glu_alpha, limit=glu_limit)
    options = product.parse_options(_OP, fused, x, unit, precision, preferred_element_type)
    y: jax.Array = _fp8_matmul(fused, x, _scale_of(x, x_scale), options)
    return y


def _as_fp8(name: str, w: Weights, scale: ArrayLike | None) -> QuantizedArray:
    checked = operands.as_weights(_OP, name, w)
    kind = checked.qtype if isinstance(checked, QuantizedArray) else checked.dtype
    if str(kind) not in ("F8_E4M3", "float8_e4m3fn"):
        raise TypeError(f"{_OP}: {name} must be F8_E4M3 or float8_e4m3fn, got {kind}")
    if isinstance(checked, QuantizedArray):
        if scale is None:
            return checked
        if checked.scale is not None:
            raise ValueError(f"{_OP}: {name} carries a scale already, so {name}_scale must be None")
    data = checked.data if isinstance(checked, QuantizedArray) else checked
    try:
        scaled = QuantizedArray(data.view(jnp.uint8), QType.F8_E4M3, scale)
    except ValueError as error:
        raise ValueError(f"{_OP}: {name}_scale does not fit: {error}") from None
    # Floats go back in place of their bytes, which have no gradient.
    restored: QuantizedArray = jax.tree.map(lambda x: data if x is scaled.data else x, scaled)
    return restored


def _scale_of(x: jax.Array, x_scale: ArrayLike | str | None) -> jax.Array | None:
    """A scalar, one scale per token, or None if each token is to find its own."""
    if x_scale is None:
        return jnp.float32(1) if x.dtype == _E4M3 else None
    if isinstance(x_scale, str):
        if x_scale not in ("token", "tensor"):
            raise ValueError(
                f"{_OP}: x_scale must be 'token', 'tensor' or numbers, got {x_scale!r}"
            )
        if x.dtype == _E4M3:
            raise ValueError(f"{_OP}: x is in FP8 already, so x_scale cannot be {x_scale!r}")
        if x_scale == "token" or x.size == x.shape[-1]:
            return None
        # A NaN or an infinity stays in its own token.
        return _peak_scale(jnp.where(jnp.isfinite(x), x, 0), axis=None).reshape(())
    scale = jnp.asarray(x_scale, jnp.float32)
    if scale.size == 1 and scale.ndim <= x.ndim:
        return scale.reshape(())
    if scale.shape != (*x.shape[:-1], 1):
        raise ValueError(
            f"{_OP}: for x of shape {x.shape}, x_scale must be a scalar or have shape "
            f"{(*x.shape[:-1], 1)}, got {scale.shape}"
        )
    return scale


def _peak_scale(x: jax.Array, axis: int | None) -> jax.Array:
    peak = jnp.abs(x).max(axis, keepdims=True, initial=0).astype(jnp.float32)
    return jnp.maximum(peak / E4M3_MAX, 2.0**-126)


@functools.partial(jax.jit, static_argnums=3, inline=True)
@sharded(rules.fp8_matmul)
def _fp8_matmul(fused: Fused, x: jax.Array, scale: jax.Array | None, options: Options) -> jax.Array:
    narrowed, kernel_options = product.for_kernels(x, options)
    x = x if x.dtype == _E4M3 else narrowed
    per_token = scale is not None and scale.ndim > 0
    shared = None if scale is None or per_token else scale.reshape(1, 1, 1)

    def multiply(x: jax.Array, scale: jax.Array | None = shared) -> jax.Array:
        return fp8_matmul_p(x, scale, *fused.stacks(), options=kernel_options)

    inputs = (x, scale) if per_token else (x,)
    return batches.by_matrix(multiply, fused.w.shape, inputs).astype(options.dtype)


def _result(
    x: jax.Array, scale: jax.Array | None, up: Stack, gate: Stack | None, options: Options
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*x.shape[:2], up.shape[1]), options.dtype)


def rounded(x: jax.Array, scale: jax.Array | None, exact: bool) -> jax.Array:
    """The activations as FP8 tensor cores would see them, in float32."""
    values = x.astype(jnp.float32)
    if x.dtype != _E4M3 and exact:
        if scale is None:
            return values
        return jnp.clip(values, -E4M3_MAX * abs(scale), E4M3_MAX * abs(scale))
    scale = _peak_scale(x, axis=-1) if scale is None else scale
    if x.dtype != _E4M3:
        codes = jnp.clip(values / jnp.where(scale == 0, 1, scale), -E4M3_MAX, E4M3_MAX)
        # Without the barrier, XLA drops the round trip.
        values = jax.lax.optimization_barrier(codes.astype(_E4M3)).astype(jnp.float32)
    return values * scale


def _plain(
    x: jax.Array, scale: jax.Array | None, up: Stack, gate: Stack | None, options: Options
) -> jax.Array:
    return mul_mat_p(rounded(x, scale, options.exact), up, gate, options=options)


def _native_form(
    kernels: Kernels,
    x: jax.Array,
    scale: jax.Array | None,
    up: Stack,
    gate: Stack | None,
    options: Options,
) -> jax.Array:
    if kernels.platform == "cuda" and scale is None and x.shape[1] == 1:
        return mul_mat_p(x, up, gate, options=options)  # One launch, and just as bound by memory.
    if kernels.platform != "cuda" or options.exact or not _native.has_fp8_cores():
        return _plain(x, scale, up, gate, options)
    inputs = [x] if scale is None else [x, scale]
    result = _result(x, scale, up, gate, options)
    return product.call_kernel(
        kernels,
        _OP,
        result,
        inputs,
        up,
        gate,
        options,
        tensor_cores=True,
        x_scale=scale is not None,
    )


def _batch(
    size: int, batched: Any, x: jax.Array, scale: jax.Array | None, *stacks: Any, options: Options
) -> jax.Array:
    def multiply(inputs: tuple[jax.Array, jax.Array | None], *stacks: Any) -> jax.Array:
        tokens, own_scales = inputs
        return fp8_matmul_p(
            tokens, scale if own_scales is None else own_scales, *stacks, options=options
        )

    if scale is None or (scale.size == 1 and not batched[1]):
        return batches.mapped(multiply, size, ((batched[0], None), *batched[2:]), (x, None), stacks)
    x, scales = with_batch(size, batched[:2], (x, scale))
    inputs = x, jnp.broadcast_to(scales, (*x.shape[:-1], 1))
    return batches.mapped(multiply, size, ((True, True), *batched[2:]), inputs, stacks)


# Takes mul_mat_p's operands, and after x its scale: None, `[1, 1, 1]` or `[G, M, 1]`.
fp8_matmul_p = Operation(_OP, result=_result, plain=_plain, native=_native_form, batch=_batch)
