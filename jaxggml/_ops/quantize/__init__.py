"""`quantize`: floats to blocks."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxggml._core import checks, scales
from jaxggml._core.array import QuantizedArray
from jaxggml._core.formats.encode import E4M3_MAX, ENCODERS
from jaxggml._core.qtype import FLOAT_DTYPES, QType
from jaxggml._ops.quantize.operation import Quantize, Search

# Formats whose encoders have no choice to weigh, so that an importance changes nothing.
UNWEIGHTED = (QType.Q8_0, QType.MXFP4, QType.F8_E4M3, *FLOAT_DTYPES)
# The largest values of the formats that need a scale to reach those of a matrix.
_RANGES = {QType.F8_E4M3: E4M3_MAX, QType.NVFP4: 6 * E4M3_MAX}
SCALED = frozenset(_RANGES)


def quantize(
    x: ArrayLike,
    qtype: QType | str,
    *,
    importance: ArrayLike | None = None,
    scale: ArrayLike | None = None,
) -> QuantizedArray | jax.Array:
    """Encodes `x[..., N, K]` in blocks along its last axis.

    Without an importance, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, MXFP4 and F8_E4M3 get the bytes
    that ggml gives. All else is a search for the least squared error, which runs on the host.

    Args:
        x: The values.
        qtype: Any format. F32, F16 and BF16 give a plain array.
        importance: The weight of each column's squared error, `[K]` or `[..., K]` with one row for
            each matrix. Q8_0, MXFP4, F8_E4M3 and the floats have no use for it.
        scale: The result's scale, as for `QuantizedArray`; the blocks hold `x / scale`. F8_E4M3
            and NVFP4 default to the one per matrix that maps its largest magnitude to theirs.
    """
    qtype, values = QType(qtype), checks.as_floats("quantize", "x", x)
    weights = None if importance is None else _as_importance(importance, values.shape)
    check_blocks("quantize", values.shape, qtype, scale)
    if not qtype.is_quantized:
        return values.astype(FLOAT_DTYPES[qtype])
    factor = None if scale is None else scales.normalize(scale, values.shape, qtype)
    used = None if qtype in UNWEIGHTED else weights
    result: QuantizedArray = _quantize(values, factor, used, qtype)
    return result


def check_blocks(op: str, shape: tuple[int, ...], qtype: QType, scale: object = None) -> None:
    """Checks that values of `shape` can be encoded as `qtype`."""
    if not qtype.is_quantized:
        if scale is not None:
            raise ValueError(f"{op}: {qtype} gives a plain array, which cannot carry a scale")
    elif not shape or shape[-1] % qtype.block_size:
        raise ValueError(
            f"{op}: the last axis must be a multiple of {qtype}'s {qtype.block_size} values, "
            f"got shape {shape}"
        )


def check_writable(op: str, shape: tuple[int, ...], qtype: QType, scale: object = None) -> None:
    """The same for the operations that write rows in place, which cannot search."""
    if qtype.is_quantized and qtype not in ENCODERS:
        known = ", ".join(map(str, ENCODERS))
        raise NotImplementedError(f"{op}: {qtype} cannot be written in place; use one of {known}")
    check_blocks(op, shape, qtype, scale)


def _as_importance(importance: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """With the rank of the values, so that it broadcasts against them."""
    weights = jnp.asarray(importance, jnp.float32)
    if weights.shape not in (shape[-1:], shape[:-2] + shape[-1:]):
        raise ValueError(f"quantize: importance of shape {weights.shape} does not fit x of {shape}")
    return jnp.expand_dims(weights, range(weights.ndim - 1, len(shape) - 1))


@functools.partial(jax.jit, static_argnums=3, inline=True)
def _quantize(
    x: jax.Array, scale: jax.Array | None, importance: jax.Array | None, qtype: QType
) -> QuantizedArray:
    if scale is None and qtype in _RANGES:
        scale = _full_range_scale(x.astype(jnp.float32), _RANGES[qtype])
    if qtype in ENCODERS and importance is None:
        return QuantizedArray(Quantize(x=x, scale=scale, qtype=qtype)(), qtype, scale)
    blocks = Search(x=x, scale=scale, importance=importance, qtype=qtype)()
    return QuantizedArray(blocks, qtype, scale)


def _full_range_scale(x: jax.Array, largest: float) -> jax.Array:
    matrix = tuple(range(x.ndim))[-2:]
    peak = jnp.max(jnp.abs(x), matrix, keepdims=True, initial=0, where=jnp.isfinite(x))
    return jnp.where(peak / largest > 0, peak / largest, 1)
