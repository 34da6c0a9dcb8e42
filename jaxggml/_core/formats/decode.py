"""Decoders: `uint8[blocks, block_bytes]` to `float32[blocks, block_size]`."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxggml._core.formats.codebooks import FP4_VALUES, IQ4_VALUES, grid
from jaxggml._core.qtype import QType

Decoder = Callable[[Array], Array]
_DECODERS: dict[QType, Decoder] = {}


def decode(data: Array, qtype: QType) -> Array:
    """The float32 values `[..., K]` of rows `[..., row_bytes]`, or of rows of plain floats."""
    if jnp.issubdtype(data.dtype, jnp.floating):
        return data.astype(jnp.float32)
    values = _DECODERS[qtype](data.reshape(-1, qtype.block_bytes))
    return values.reshape(*data.shape[:-1], -1)


def _decoder(function: Decoder) -> Decoder:
    _DECODERS[QType(function.__name__.lstrip("_"))] = function
    return function


def _flat(x: Array) -> Array:
    return x.reshape(x.shape[0], -1)


def _join(*parts: Array) -> Array:
    return jnp.concatenate(parts, axis=1)


def _words(b: Array, size: int = 1) -> Array:
    """Little-endian words of `size` bytes, as int32."""
    parts = b.reshape(b.shape[0], -1, size).astype(jnp.int32)
    return (parts << np.arange(0, 8 * size, 8, dtype=np.int32)[None, None]).sum(-1, dtype=jnp.int32)


def _from_half_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16).astype(jnp.float32)


def _half(b: Array, at: int) -> Array:
    return _from_half_bits(_words(b[:, at : at + 2], 2))


def _fields(words: Array, bits: int, count: int | None = None, stride: int = 1) -> Array:
    """Splits words into `count` fields of `bits` bits, lowest first; by default, whole bytes.

    Each group of `stride` words gives the first field of every word, then the second, and so on.
    """
    shifts = bits * np.arange(count or 8 // bits, dtype=np.int32).reshape(1, 1, -1, 1)
    grouped = words.astype(jnp.int32).reshape(words.shape[0], -1, 1, stride)
    return _flat(grouped >> shifts & (1 << bits) - 1)


def _lookup(table: np.ndarray[tuple[int, ...], np.dtype[np.int8]], index: Array) -> Array:
    return _flat(jnp.asarray(table)[index]).astype(jnp.int32)


def _times(factor: Array, x: Array) -> Array:
    """Multiplies equal consecutive groups of `x` by one factor each."""
    groups = x.reshape(*factor.shape, -1).astype(jnp.float32)
    return _flat(factor.astype(jnp.float32)[..., None] * groups)


def _plus(offset: Array, x: Array) -> Array:
    return _flat(offset[..., None] + x.reshape(*offset.shape, -1))


def _signed(magnitudes: Array, sign_bytes: Array) -> Array:
    return magnitudes * (1 - 2 * _fields(sign_bytes, 1))


def _with_parity(seven_signs: Array) -> Array:
    """Adds the eighth sign, which makes the count of negative values even."""
    return seven_signs | (lax.population_count(seven_signs) & 1) << 7


def _int8(b: Array) -> Array:
    return lax.bitcast_convert_type(b, jnp.int8)


def _e4m3(b: Array) -> Array:
    return lax.bitcast_convert_type(b, jnp.float8_e4m3fn).astype(jnp.float32)


@_decoder
def _f8_e4m3(b: Array) -> Array:
    return _e4m3(b)


@_decoder
def _q1_0(b: Array) -> Array:
    return _times(_half(b, 0), 2 * _fields(b[:, 2:], 1) - 1)


@_decoder
def _q2_0(b: Array) -> Array:
    return _times(_half(b, 0), _fields(b[:, 2:], 2) - 1)


@_decoder
def _q4_0(b: Array) -> Array:
    return _times(_half(b, 0), _fields(b[:, 2:], 4, stride=16) - 8)


@_decoder
def _q4_1(b: Array) -> Array:
    return _plus(_half(b, 2), _times(_half(b, 0), _fields(b[:, 4:], 4, stride=16)))


def _five_bit_codes(b: Array) -> Array:
    return _fields(b[:, 4:], 4, stride=16) | _fields(b[:, :4], 1) << 4


@_decoder
def _q5_0(b: Array) -> Array:
    return _times(_half(b, 0), _five_bit_codes(b[:, 2:]) - 16)


@_decoder
def _q5_1(b: Array) -> Array:
    return _plus(_half(b, 2), _times(_half(b, 0), _five_bit_codes(b[:, 4:])))


@_decoder
def _q8_0(b: Array) -> Array:
    return _times(_half(b, 0), _int8(b[:, 2:]))


@_decoder
def _q2_k(b: Array) -> Array:
    scales, mins = _times(_half(b, 80), b[:, :16] & 15), _times(_half(b, 82), b[:, :16] >> 4)
    return _plus(-mins, _times(scales, _fields(b[:, 16:80], 2, stride=32)))


@_decoder
def _q3_k(b: Array) -> Array:
    codes = _fields(b[:, 32:96], 2, stride=32) | _fields(b[:, :32], 1, stride=32) << 2
    scales = _fields(b[:, 96:104], 4, stride=8) | _fields(b[:, 104:108], 2, stride=4) << 4
    return _times(_times(_half(b, 108), scales - 32), codes - 4)


def _with_six_bit_scales(b: Array, codes: Array) -> Array:
    """Applies the 16-byte header that Q4_K and Q5_K share."""
    scales, mins, rest = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = _times(_half(b, 0), _join(scales & 63, rest & 15 | scales >> 6 << 4))
    mins = _times(_half(b, 2), _join(mins & 63, rest >> 4 | mins >> 6 << 4))
    return _plus(-mins, _times(scales, codes))


@_decoder
def _q4_k(b: Array) -> Array:
    return _with_six_bit_scales(b, _fields(b[:, 16:], 4, stride=32))


@_decoder
def _q5_k(b: Array) -> Array:
    codes = _fields(b[:, 48:], 4, stride=32) | _fields(b[:, 16:48], 1, stride=32) << 4
    return _with_six_bit_scales(b, codes)


@_decoder
def _q6_k(b: Array) -> Array:
    codes = _fields(b[:, :128], 4, stride=64) | _fields(b[:, 128:192], 2, stride=32) << 4
    return _times(_times(_half(b, 208), _int8(b[:, 192:208])), codes - 32)


def _iq1(d: Array, scales: Array, index: Array, negative: Array) -> Array:
    """Ternary grid values moved by an eighth; `negative` has the direction for each group."""
    values = _plus(1 - 2 * negative, 8 * _lookup(grid("IQ1_S"), index))
    return _times(_times(d / 8, 2 * scales + 1), values)


@_decoder
def _iq1_s(b: Array) -> Array:
    high = _words(b[:, 34:], 2)
    index = _words(b[:, 2:34]) | _fields(high, 3, 4) << 8
    return _iq1(_half(b, 0), high >> 12 & 7, index, high >> 15)


@_decoder
def _iq1_m(b: Array) -> Array:
    high, scales = _fields(b[:, 32:48], 4), _words(b[:, 48:], 2)
    d = (scales >> 12 << np.arange(0, 16, 4, dtype=np.int32)[None]).sum(1, keepdims=True)
    index = _words(b[:, :32]) | (high & 7) << 8
    return _iq1(_from_half_bits(d), _fields(scales, 3, 4), index, high >> 3)


def _odd_scaled(d: Array, scales: Array, codes: Array) -> Array:
    return _times(_times(d, 2 * scales + 1), codes)


def _xxs(d: Array, magnitudes: Array, tail: Array) -> Array:
    """Each 4-byte word of `tail` has four 7-bit sign fields and a 4-bit scale."""
    words = _words(tail, 4)
    return _odd_scaled(d, words >> 28 & 15, _signed(magnitudes, _with_parity(_fields(words, 7, 4))))


@_decoder
def _iq2_xxs(b: Array) -> Array:
    runs = b[:, 2:].reshape(-1, 8, 8)
    return _xxs(_half(b, 0) / 8, _lookup(grid("IQ2_XXS"), runs[..., :4]), _flat(runs[..., 4:]))


@_decoder
def _iq2_xs(b: Array) -> Array:
    words = _words(b[:, 2:66], 2)
    codes = _signed(_lookup(grid("IQ2_XS"), words & 511), _with_parity(words >> 9))
    return _odd_scaled(_half(b, 0) / 8, _fields(b[:, 66:], 4), codes)


@_decoder
def _iq2_s(b: Array) -> Array:
    index = _words(b[:, 2:34]) | _fields(b[:, 66:74], 2) << 8
    codes = _signed(_lookup(grid("IQ2_S"), index), b[:, 34:66])
    return _odd_scaled(_half(b, 0) / 8, _fields(b[:, 74:], 4), codes)


@_decoder
def _iq3_xxs(b: Array) -> Array:
    return _xxs(_half(b, 0) / 4, _lookup(grid("IQ3_XXS"), b[:, 2:66]), b[:, 66:])


@_decoder
def _iq3_s(b: Array) -> Array:
    index = _words(b[:, 2:66]) | _fields(b[:, 66:74], 1) << 8
    codes = _signed(_lookup(grid("IQ3_S"), index), b[:, 74:106])
    return _odd_scaled(_half(b, 0), _fields(b[:, 106:], 4), codes)


@_decoder
def _iq4_nl(b: Array) -> Array:
    return _times(_half(b, 0), _lookup(IQ4_VALUES, _fields(b[:, 2:], 4, stride=16)))


@_decoder
def _iq4_xs(b: Array) -> Array:
    scales = _fields(b[:, 4:8], 4) | _fields(b[:, 2:4], 2) << 4
    codes = _lookup(IQ4_VALUES, _fields(b[:, 8:], 4, stride=16))
    return _times(_times(_half(b, 0), scales - 32), codes)


def _trits(b: Array, count: int) -> Array:
    """A byte is a base-3 fraction: multiplying by 3**i brings digit i to the front."""
    powers = (3 ** np.arange(count)).astype(np.uint8).reshape(1, -1, 1)
    return _flat(b[:, None, :] * powers).astype(jnp.int32) * 3 >> 8


@_decoder
def _tq1_0(b: Array) -> Array:
    codes = _join(_trits(b[:, :32], 5), _trits(b[:, 32:48], 5), _trits(b[:, 48:52], 4))
    return _times(_half(b, 52), codes - 1)


@_decoder
def _tq2_0(b: Array) -> Array:
    return _times(_half(b, 64), _fields(b[:, :64], 2, stride=32) - 1)


def mxfp4_step(exponent: Array) -> Array:
    """2**(exponent - 128): half of the block's scale. The lowest two are subnormal."""
    bits = jnp.where(exponent < 2, 1 << 21 << exponent, exponent - 1 << 23)
    return lax.bitcast_convert_type(bits, jnp.float32)


@_decoder
def _mxfp4(b: Array) -> Array:
    codes = _lookup(FP4_VALUES, _fields(b[:, 1:], 4, stride=16))
    return _times(mxfp4_step(_words(b[:, :1])), codes)


@_decoder
def _nvfp4(b: Array) -> Array:
    # As on ggml's CPU backend: 0x7F is zero, the top bit is ignored, and so 0xFF is 480.
    scales = b[:, :4]
    scales = jnp.select([scales == 0x7F, scales == 0xFF], [0.0, 480.0], _e4m3(scales & 0x7F))
    return _times(scales / 2, _lookup(FP4_VALUES, _fields(b[:, 4:], 4, stride=8)))
