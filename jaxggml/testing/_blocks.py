"""The formats' bytes in NumPy. What they mean comes from the gguf package, wherever it knows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxggml._core.qtype import QType

# Values and bytes per block, for the formats that the gguf package lacks.
_EXTRA_SIZES = {"Q2_0": (64, 18), "F8_E4M3": (1, 1)}

# Where each format keeps its float16 scales.
_HALF_OFFSETS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["Q1_0", "Q2_0", "Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)},
}

FORMATS = sorted([*_HALF_OFFSETS, "IQ1_M", "MXFP4", "NVFP4", "F8_E4M3"])
FLOATS: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def block_sizes(qtype: QType | str) -> tuple[int, int]:
    """The values and the bytes in a block."""
    name = str(qtype)
    return _EXTRA_SIZES.get(name) or gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


def random_blocks(
    qtype: QType | str, shape: Sequence[int], seed: int = 0, gain: float = 1
) -> NDArray[np.uint8]:
    """Random bytes for values of `shape`, with small finite scales of both signs.

    `gain` multiplies the scales that are float16.
    """
    name, (values, size) = str(qtype), block_sizes(qtype)
    rng = np.random.default_rng(seed)
    count = math.prod(shape) // values
    blocks = rng.integers(0, 256, (count, size), np.uint8)

    def halves() -> NDArray[Any]:
        scales: NDArray[Any] = gain * rng.uniform(0.002, 0.004, count) * rng.choice([-1, 1], count)
        return scales.astype("<f2")

    for offset in _HALF_OFFSETS.get(name, ()):
        blocks[:, offset : offset + 2] = halves()[:, None].view(np.uint8)
    if name == "IQ1_M":
        nibbles = halves().view("<u2")[:, None] >> np.array([0, 4, 8, 12]) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    elif name == "MXFP4":
        blocks[:, 0] = rng.integers(118, 123, count)
    elif name == "NVFP4":
        blocks[:, :4] = rng.integers(0, 40, (count, 4))
    elif name == "F8_E4M3":
        blocks[blocks & 0x7F == 0x7F] = 0
    return blocks.reshape(*shape[:-1], shape[-1] // values * size)


def decode(data: ArrayLike, qtype: QType | str) -> NDArray[np.float32]:
    name, data, (values, size) = str(qtype), np.asarray(data), block_sizes(qtype)
    shape = (*data.shape[:-1], data.shape[-1] // size * values)
    if data.size == 0:
        return np.zeros(shape, np.float32)
    if name == "F8_E4M3":
        return np.asarray(data.view(ml_dtypes.float8_e4m3fn), np.float32)
    if name in ("Q1_0", "Q2_0"):
        blocks = data.reshape(-1, size)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        codes = 2 * bits - 1 if name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
        return np.asarray(blocks[:, :2].copy().view("<f2") * codes).reshape(shape)
    return gguf.dequantize(data, gguf.GGMLQuantizationType[name])
