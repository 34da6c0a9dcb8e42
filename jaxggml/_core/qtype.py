"""ggml's tensor types."""

from __future__ import annotations

import enum
from typing import Any

import jax.numpy as jnp
import numpy as np


class QType(enum.IntEnum):
    """A tensor type, with ggml's name and id. `QType("q4_k")` takes a name in any letter case."""

    _block: tuple[int, int]

    # id, values per block, bytes per block
    F32 = 0, 1, 4
    F16 = 1, 1, 2
    Q4_0 = 2, 32, 18
    Q4_1 = 3, 32, 20
    Q5_0 = 6, 32, 22
    Q5_1 = 7, 32, 24
    Q8_0 = 8, 32, 34
    Q2_K = 10, 256, 84
    Q3_K = 11, 256, 110
    Q4_K = 12, 256, 144
    Q5_K = 13, 256, 176
    Q6_K = 14, 256, 210
    IQ2_XXS = 16, 256, 66
    IQ2_XS = 17, 256, 74
    IQ3_XXS = 18, 256, 98
    IQ1_S = 19, 256, 50
    IQ4_NL = 20, 32, 18
    IQ3_S = 21, 256, 110
    IQ2_S = 22, 256, 82
    IQ4_XS = 23, 256, 136
    IQ1_M = 29, 256, 56
    BF16 = 30, 1, 2
    TQ1_0 = 34, 256, 54
    TQ2_0 = 35, 256, 66
    MXFP4 = 39, 32, 17
    NVFP4 = 40, 64, 36
    Q1_0 = 41, 128, 18
    Q2_0 = 42, 64, 18
    F8_E4M3 = 43, 1, 1

    def __new__(cls, value: int | str, block_size: int = 1, block_bytes: int = 1) -> QType:
        member = int.__new__(cls, value)
        member._value_ = int(value)
        member._block = (block_size, block_bytes)
        return member

    @classmethod
    def _missing_(cls, value: object) -> QType:
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise ValueError(f"unknown tensor type {value!r}; known: {', '.join(cls.__members__)}")

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"QType.{self.name}"

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)

    @property
    def block_size(self) -> int:
        """Values in one block. A row holds whole blocks."""
        return self._block[0]

    @property
    def block_bytes(self) -> int:
        """Bytes in one block."""
        return self._block[1]

    @property
    def is_quantized(self) -> bool:
        """False for F32, F16 and BF16, whose tensors are plain arrays."""
        return self not in FLOAT_DTYPES

    def row_bytes(self, k: int) -> int:
        """Bytes in a row of `k` values."""
        if k % self.block_size:
            raise ValueError(
                f"{self} needs rows of a multiple of {self.block_size} values, got {k}"
            )
        return k // self.block_size * self.block_bytes


FLOAT_DTYPES: dict[QType, np.dtype[Any]] = {
    QType.F32: np.dtype(jnp.float32),
    QType.F16: np.dtype(jnp.float16),
    QType.BF16: np.dtype(jnp.bfloat16),
}

# What `set_rows` writes and `flash_attn` reads; kCacheTypes in ffi/core/attention.h has their ids.
CACHE_TYPES = tuple(
    map(QType, ("F32", "F16", "BF16", "F8_E4M3", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL"))
)


def fitting(qtype: QType, columns: int) -> QType:
    """`qtype` if rows of this length hold whole blocks of it, or else llama.cpp's fallback."""
    larger = {QType.Q4_K: QType.Q5_0, QType.Q5_K: QType.Q5_1, QType.Q6_K: QType.Q8_0}
    fallback = larger.get(qtype, QType.IQ4_NL if qtype.name.startswith("IQ") else QType.Q4_0)
    return next(q for q in (qtype, fallback, QType.F16) if columns % q.block_size == 0)
