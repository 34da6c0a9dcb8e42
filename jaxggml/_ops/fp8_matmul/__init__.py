"""`fp8_matmul`: FP8 activations times FP8 weights."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks
from jaxggml._core.array import QuantizedArray
from jaxggml._core.checks import PrecisionLike, Weights
from jaxggml._core.qtype import QType
from jaxggml._ops.fp8_matmul.operation import Fp8Matmul, Fp8MatmulId, peak_scale
from jaxggml._ops.mul_mat_id import by_job
from jaxggml._ops.mul_mat_id import check_shapes as check_expert_shapes
from jaxggml._ops.products.base import as_glu, as_stacks
from jaxggml._ops.products.batches import check_shapes

_OP = "fp8_matmul"
_E4M3 = jnp.float8_e4m3fn


def fp8_matmul(
    w: Weights,
    x: ArrayLike,
    w_scale: ArrayLike | None = None,
    x_scale: ArrayLike | str | None = None,
    *,
    ids: ArrayLike | None = None,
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
        ids: With these, `w` is a stack of experts, and the shapes are `mul_mat_id`'s.
        precision: "highest" leaves the activations unrounded, though a given scale still saturates.
        preferred_element_type: The result's type; by default that of `x`, or bfloat16 for FP8.
    """
    if gate is None and gate_scale is not None:
        raise ValueError(f"{_OP}: gate_scale needs a gate")
    scaled_gate = None if gate is None else _as_fp8("gate", gate, gate_scale)
    up, checked_gate = as_stacks(_OP, _as_fp8("w", w, w_scale), bias, scaled_gate, gate_bias)
    x = checks.as_floats(_OP, "x", x)
    if ids is None:
        check_shapes(_OP, up.shape, x.shape)
    else:
        ids = checks.as_ids(_OP, ids)
        check_expert_shapes(_OP, up.shape, x.shape, ids.shape)
    if preferred_element_type is None and x.dtype.itemsize == 1:
        preferred_element_type = jnp.bfloat16
    scale = _scale_of(x, x_scale)
    scale = scale if scale is None or scale.ndim else scale.reshape([1] * x.ndim)
    given: Any = {
        "w": up,
        "gate": checked_gate,
        "glu": as_glu(_OP, gate is not None, glu, glu_alpha, glu_limit),
        "exact": checks.is_exact(_OP, precision),
        "dtype": checks.result_dtype(_OP, x, preferred_element_type),
    }
    if ids is None:
        return Fp8Matmul(x=x, x_scale=scale, **given)()
    x, scale = jax.tree.map(lambda own: by_job(own, ids), (x, scale))
    return Fp8MatmulId(ids=ids, x=x, x_scale=scale, **given)()


def _as_fp8(name: str, w: Weights, scale: ArrayLike | None) -> QuantizedArray:
    checked = checks.as_weights(_OP, name, w)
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
        return peak_scale(jnp.where(jnp.isfinite(x), x, 0), axis=None).reshape(())
    scale = jnp.asarray(x_scale, jnp.float32)
    if scale.size == 1 and scale.ndim <= x.ndim:
        return scale.reshape(())
    if scale.shape != (*x.shape[:-1], 1):
        raise ValueError(
            f"{_OP}: for x of shape {x.shape}, x_scale must be a scalar or have shape "
            f"{(*x.shape[:-1], 1)}, got {scale.shape}"
        )
    return scale
