"""Encoders: `float32[blocks, block_size]` to `uint8[blocks, block_bytes]`.

They follow the native encoders step by step. XLA may fuse or reorder the arithmetic, so a value
that lies on a rounding boundary can get the neighbouring code.
"""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim

from jaxggml._core.formats.codebooks import FP4_VALUES, IQ4_VALUES
from jaxggml._core.formats.decode import mxfp4_step
from jaxggml._core.qtype import QType

E4M3_MAX = 448.0


def encode(x: Array, qtype: QType, fitted: bool = False) -> Array:
    """The rows `[..., row_bytes]` for values `[..., K]`.

    With `fitted`, the formats in `_FITTED` search for their steps, and do not give ggml's bytes.
    """
    encoder = (ENCODERS | _FITTED if fitted else ENCODERS)[qtype]
    parts = encoder(x.astype(jnp.float32).reshape(-1, qtype.block_size))
    blocks = jnp.concatenate([part.astype(jnp.uint8) for part in parts], axis=1)
    return blocks.reshape(*x.shape[:-1], -1)


def _half(x: Array) -> Array:
    if is_symbolic_dim(x.shape[0]):  # XLA could not infer a narrowing bitcast's shape.
        bits = lax.bitcast_convert_type(x.astype(jnp.float16), jnp.uint16)
        return jnp.concatenate([bits & 255, bits >> 8], axis=1).astype(jnp.uint8)
    return lax.bitcast_convert_type(x[:, 0].astype(jnp.float16), jnp.uint8)


def _inverse(d: Array) -> Array:
    return jnp.where(d == 0, 0, 1 / d)


def _peak(x: Array) -> Array:
    """The first value of the largest magnitude, with its sign."""
    peak = jnp.take_along_axis(x, jnp.abs(x).argmax(1, keepdims=True), axis=1)
    return jnp.where(peak == 0, 0, peak)


def _packed(codes: Array, bits: int) -> list[Array]:
    codes = codes.astype(jnp.uint8)
    nibbles = codes[:, :16] & 15 | codes[:, 16:] << 4
    if bits == 4:
        return [nibbles]
    fifth = (codes >> 4).reshape(-1, 4, 8) << np.arange(8, dtype=np.uint8)[None, None]
    return [fifth.sum(-1), nibbles]


def _symmetric(x: Array, bits: int) -> list[Array]:
    zero = 1 << bits - 1
    d = _peak(x) / -zero
    codes = jnp.minimum(x * _inverse(d) + (zero + 0.5), 2 * zero - 1)
    return [_half(d), *_packed(codes, bits)]


def _affine(x: Array, bits: int) -> list[Array]:
    top, low = (1 << bits) - 1, x.min(1, keepdims=True)
    d = (x.max(1, keepdims=True) - low) / top
    codes = jnp.minimum((x - low) * _inverse(d) + 0.5, top)
    return [_half(d), _half(low), *_packed(codes, bits)]


def _fitted(x: Array, bits: int, has_min: bool) -> list[Array]:
    """See `fit_codes` in ffi/formats/fitting.h."""
    top = (1 << bits) - 1
    if has_min:
        low = x.min(1, keepdims=True)
        radius = (x.max(1, keepdims=True) - low) / 2
        origin, middle = low + radius, top / 2
    else:
        origin, radius, middle = jnp.zeros_like(x[:, :1]), -_peak(x), (top + 1) / 2
    units = (x - origin) * jnp.where(jnp.abs(radius) > 1e-30, 1 / radius, 0)
    reaches = middle + np.arange(-3, 5, dtype=np.float32)[:, None, None] * 0.26
    codes = jnp.floor(units[None] * reaches + (middle + 0.5)).clip(0, top)
    levels = codes - (codes.mean(2, keepdims=True) if has_min else middle)
    crosses = (levels * units[None]).sum(2, keepdims=True)
    slopes = crosses * _inverse((levels * levels).sum(2, keepdims=True))
    best = (slopes * crosses).argmax(0, keepdims=True)
    codes, slope = (jnp.take_along_axis(each, best, axis=0)[0] for each in (codes, slopes))
    lowest = origin + radius * (units - slope * codes).mean(1, keepdims=True)
    return [_half(slope * radius), *[_half(lowest)] * has_min, *_packed(codes, bits)]


def _q8_0(x: Array) -> list[Array]:
    d = jnp.abs(_peak(x)) / 127
    codes = lax.round(x * _inverse(d), lax.RoundingMethod.AWAY_FROM_ZERO)
    return [_half(d), lax.bitcast_convert_type(codes.astype(jnp.int8), jnp.uint8)]


def _iq4_nl(x: Array) -> list[Array]:
    values = IQ4_VALUES.astype(np.float32)
    midpoints = ((values[1:] + values[:-1]) / 2)[None, None]
    peak, weight = _peak(x), x * x

    def nearest(inverse: Array) -> Array:
        return ((inverse * x)[..., None] >= midpoints).sum(-1)

    def fit(target: Array) -> tuple[Array, Array]:
        """The best step, and its merit, for the codes that map the peak to `target`."""
        q = jnp.asarray(values)[nearest(target * _inverse(peak))]
        cross = (weight * q * x).sum(1, keepdims=True)
        d = cross * _inverse((weight * q * q).sum(1, keepdims=True))
        return d, d * cross

    steps, merits = lax.map(fit, jnp.array([127, *range(-134, -119)], jnp.float32))
    d = jnp.take_along_axis(steps, merits.argmax(0, keepdims=True), axis=0)[0]
    return [_half(d), *_packed(nearest(_inverse(d)), 4)]


def _mxfp4(x: Array) -> list[Array]:
    peak = jnp.abs(_peak(x))
    finite = jnp.isfinite(peak)
    exponent = jnp.maximum((lax.bitcast_convert_type(peak, jnp.int32) >> 23) - 2, 0)
    levels = mxfp4_step(exponent)[..., None] * FP4_VALUES.astype(np.float32)[None, None]
    codes = jnp.abs(levels - x[..., None]).argmin(-1)
    return [jnp.where(finite, exponent, 255), *_packed(jnp.where(finite, codes, 7), 4)]


def _f8_e4m3(x: Array) -> list[Array]:
    saturated = jnp.clip(x, -E4M3_MAX, E4M3_MAX).astype(jnp.float8_e4m3fn)
    # On CUDA, XLA would drop a round trip through FP8, and its rounding with it.
    return [lax.bitcast_convert_type(lax.optimization_barrier(saturated), jnp.uint8)]


ENCODERS: dict[QType, Callable[[Array], list[Array]]] = {
    QType.Q4_0: lambda x: _symmetric(x, 4),
    QType.Q4_1: lambda x: _affine(x, 4),
    QType.Q5_0: lambda x: _symmetric(x, 5),
    QType.Q5_1: lambda x: _affine(x, 5),
    QType.Q8_0: _q8_0,
    QType.IQ4_NL: _iq4_nl,
    QType.MXFP4: _mxfp4,
    QType.F8_E4M3: _f8_e4m3,
}
_FITTED: dict[QType, Callable[[Array], list[Array]]] = {
    QType.Q4_0: lambda x: _fitted(x, 4, has_min=False),
    QType.Q4_1: lambda x: _fitted(x, 4, has_min=True),
    QType.Q5_0: lambda x: _fitted(x, 5, has_min=False),
    QType.Q5_1: lambda x: _fitted(x, 5, has_min=True),
}
