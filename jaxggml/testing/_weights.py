"""Random weights, and any weights' exact values."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxggml._core.array import QuantizedArray
from jaxggml._core.qtype import QType
from jaxggml.testing._blocks import FLOATS, decode, random_blocks

Floats = NDArray[np.float64]
Weights = QuantizedArray | ArrayLike

_TILE = 128


def random_weights(
    qtype: QType | str, shape: Sequence[int], *, seed: int = 0, rms: float | None = None
) -> QuantizedArray | jax.Array:
    """Finite weights with random codes and scales, also in formats that `quantize` cannot write.

    Args:
        qtype: Any format. F32, F16 and BF16 give a plain array of normal values.
        shape: That of the values. The last axis is a multiple of the block size.
        seed: The same one gives the same bytes.
        rms: The values' root mean square, which a `QuantizedArray` gets through its scale. By
            default it has no scale, and their size depends on the format.
    """
    qtype, shape = QType(qtype), tuple(shape)
    if not shape or min(shape) < 0 or shape[-1] % qtype.block_size:
        raise ValueError(
            f"random_weights: {qtype} needs a shape whose last axis is a multiple of "
            f"{qtype.block_size}, got {shape}"
        )
    if rms is not None and not 0 < rms < np.inf:
        raise ValueError(f"random_weights: rms must be positive and finite, got {rms}")
    with jax.ensure_compile_time_eval():
        if qtype.is_quantized:
            data = random_blocks(qtype, shape, seed)
            scale = None if rms is None else _factor(decode(data, qtype), rms)
            return QuantizedArray(data, qtype, scale)
        # Activations are often drawn with small seeds too, and must not be the same numbers.
        normal = np.random.default_rng(seed + 100).standard_normal(shape, np.float32)
        values = normal.astype(FLOATS[qtype.name])
        if rms is not None:
            values = (dequantize(values) * _factor(values, rms)).astype(values.dtype)
        return jax.numpy.asarray(values)


def _factor(values: ArrayLike, rms: float) -> np.float32:
    squares = dequantize(values) ** 2
    return np.float32(rms / np.sqrt(squares.mean()) if squares.any() else 1)


def dequantize(w: Weights) -> Floats:
    """The values of a `QuantizedArray` times its scale, or those of a plain array."""
    if not isinstance(w, QuantizedArray):
        return np.asarray(w, np.float64)
    values = decode(w.data, w.qtype).astype(np.float64)
    if w.scale is not None:
        scale = np.asarray(w.scale, np.float64)
        for axis, size in enumerate(values.shape):
            if scale.shape[axis] not in (1, size):
                scale = scale.take(np.arange(size) // _TILE, axis)
        values *= scale
    return values.mT if w.transposed else values
