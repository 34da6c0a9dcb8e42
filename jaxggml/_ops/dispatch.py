"""Which CUDA kernel multiplies how many tokens."""

from __future__ import annotations

import dataclasses
import enum
import math

from jaxggml import _native
from jaxggml._ops.operands import Stack
from jaxggml._qtype import QType


class Method(enum.Enum):
    MATVEC = enum.auto()  # Reads the weights once for each token.
    TENSOR_CORES = enum.auto()  # Decodes them in registers.
    DENSE = enum.auto()  # Decodes them into scratch, for XLA's GEMM.


@dataclasses.dataclass(frozen=True)
class _MostTokens:
    matvec: int
    tensor_cores: float
    exact_matvec: int  # At the highest precision, which the tensor cores cannot give.
    exact_f32_matvec: int  # Fewer, since XLA needs no decoding there.


# Measured on an H100, the second with its Ampere path forced.
_WGMMA = _MostTokens(matvec=1, tensor_cores=math.inf, exact_matvec=16, exact_f32_matvec=2)
_MMA = _MostTokens(matvec=1, tensor_cores=256, exact_matvec=16, exact_f32_matvec=2)


def method(path: str, tokens: int, w: Stack, exact: bool) -> Method:
    most = _WGMMA if _native.has_wgmma(path) else _MMA
    if exact:
        limit = most.exact_f32_matvec if w.qtype is QType.F32 else most.exact_matvec
        return Method.MATVEC if tokens <= limit else Method.DENSE
    if tokens <= most.matvec:
        return Method.MATVEC
    return Method.TENSOR_CORES if tokens <= most.tensor_cores else Method.DENSE
