"""`quantize`: floats to blocks."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxggml import _scale
from jaxggml._array import QuantizedArray
from jaxggml._formats.encode import E4M3_MAX, ENCODERS, encode
from jaxggml._ops import symbolic
from jaxggml._ops.operands import MAX_INDEX, as_floats, fold, for_kernels
from jaxggml._ops.primitive import Kernels, Operation, with_batch
from jaxggml._qtype import FLOAT_DTYPES, QType
from jaxggml._sharding import rules, sharded

# Formats whose encoders have no choice to weigh, so that an importance changes nothing.
_UNWEIGHTED = (QType.Q8_0, QType.MXFP4, QType.F8_E4M3, *FLOAT_DTYPES)


def quantize(
    x: ArrayLike,
    qtype: QType | str,
    *,
    importance: ArrayLike | None = None,
    scale: ArrayLike | None = None,
) -> QuantizedArray | jax.Array:
    """Encodes `x[..., N, K]` in blocks along its last axis, to the bytes that ggml gives.

    Args:
        x: The values.
        qtype: Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, MXFP4 or F8_E4M3. F32, F16 and BF16 give a
            plain array.
        importance: How much each column matters, `[K]` or `[E, K]`. Only the formats that have no
            use for it (Q8_0, MXFP4, F8_E4M3 and the floats) accept one.
        scale: The result's scale, as for `QuantizedArray`; the blocks hold `x / scale`. F8_E4M3
            defaults to the one per matrix that maps its largest magnitude to 448, and saturates.
    """
    qtype, values = QType(qtype), as_floats("quantize", "x", x)
    if importance is not None:
        _check_importance(jnp.shape(importance), values.shape, qtype)
    check_writable("quantize", values.shape, qtype, scale)
    if not qtype.is_quantized:
        return values.astype(FLOAT_DTYPES[qtype])
    factor = None if scale is None else _scale.normalize(scale, values.shape, qtype)
    result: QuantizedArray = _quantize(values, factor, qtype)
    return result


def check_writable(op: str, shape: tuple[int, ...], qtype: QType, scale: object = None) -> None:
    """Checks that values of `shape` can be encoded as `qtype`."""
    if not qtype.is_quantized:
        if scale is not None:
            raise ValueError(f"{op}: {qtype} gives a plain array, which cannot carry a scale")
    elif qtype not in ENCODERS:
        known = ", ".join(map(str, ENCODERS))
        raise NotImplementedError(f"{op}: {qtype} can be read but not written; use one of {known}")
    elif not shape or shape[-1] % qtype.block_size:
        raise ValueError(
            f"{op}: the last axis must be a multiple of {qtype}'s {qtype.block_size} values, "
            f"got shape {shape}"
        )


def kernels_can_encode(x: jax.Array) -> bool:
    """They count the pieces of up to 32 values in a row with 31 bits."""
    return not symbolic.exceeds(math.prod(x.shape[:-1]) * -(-x.shape[-1] // 32), MAX_INDEX)


def _check_importance(importance: tuple[int, ...], shape: tuple[int, ...], qtype: QType) -> None:
    if importance not in (shape[-1:], shape[:-2] + shape[-1:]):
        raise ValueError(f"quantize: importance of shape {importance} does not fit x of {shape}")
    if qtype not in _UNWEIGHTED:
        raise NotImplementedError(f"quantize: {qtype} cannot be weighted by an importance")


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _quantize(x: jax.Array, scale: jax.Array | None, qtype: QType) -> QuantizedArray:
    if scale is None and qtype is QType.F8_E4M3:
        scale = _full_range_scale(x.astype(jnp.float32))
    return QuantizedArray(_encode(x, scale, qtype), qtype, scale)


@sharded(rules.quantize)
def _encode(x: jax.Array, scale: jax.Array | None, qtype: QType) -> jax.Array:
    return quantize_p(for_kernels(x), scale, qtype=qtype)


def _full_range_scale(x: jax.Array) -> jax.Array:
    matrix = tuple(range(x.ndim))[-2:]
    peak = jnp.max(jnp.abs(x), matrix, keepdims=True, initial=0, where=jnp.isfinite(x))
    return jnp.where(peak / E4M3_MAX > 0, peak / E4M3_MAX, 1)


def _result(x: jax.Array, scale: jax.Array | None, *, qtype: QType) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*x.shape[:-1], qtype.row_bytes(x.shape[-1])), jnp.uint8)


def _plain(x: jax.Array, scale: jax.Array | None, *, qtype: QType) -> jax.Array:
    return encode(x if scale is None else _scale.divide(x, _scale.of_values(scale, x.shape)), qtype)


def _native(kernels: Kernels, x: jax.Array, scale: jax.Array | None, *, qtype: QType) -> Any:
    if not kernels_can_encode(x):
        return _plain(x, scale, qtype=qtype)
    scales = [] if scale is None else [fold(scale)]
    return kernels.call("quantize", _result(x, scale, qtype=qtype), x, *scales, type=qtype)


def _batch(size: int, batched: Any, *operands: Any, qtype: QType) -> jax.Array:
    return quantize_p(*with_batch(size, batched, operands), qtype=qtype)


quantize_p = Operation("quantize", result=_result, plain=_plain, native=_native, batch=_batch)
