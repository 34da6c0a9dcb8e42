"""Which CUDA kernel multiplies how many tokens."""

from __future__ import annotations

import dataclasses
import enum
import math

from jaxggml import _native
from jaxggml._ops import symbolic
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
    if symbolic.is_symbolic(tokens):
        return Method.DENSE if exact else Method.TENSOR_CORES
    most = _WGMMA if _native.has_wgmma(path) else _MMA
    if exact:
        limit = most.exact_f32_matvec if w.qtype is QType.F32 else most.exact_matvec
        return Method.MATVEC if tokens <= limit else Method.DENSE
    if tokens <= most.matvec:
        return Method.MATVEC
    return Method.TENSOR_CORES if tokens <= most.tensor_cores else Method.DENSE


# For experts, costs count in the weights that the tensor cores take meanwhile: on an H100, five
# million a microsecond.
_JOB_COST = 100_000
_GROUPING_COST = 15e6
_DENSE_STEP_COST = 100e6


def routed_method(ids: tuple[int, ...], up: Stack, gate: Stack | None, exact: bool) -> Method:
    """For ids of shape `[T, k]`, if the routing is even. Any other has more tokens share."""
    (tokens, used), (experts, rows, columns) = ids, up.shape
    if symbolic.is_symbolic(tokens):
        return Method.MATVEC if exact else Method.TENSOR_CORES
    jobs, cost = tokens * used, rows * columns * (2 if gate else 1) + _JOB_COST
    if exact:
        crowded = jobs > _WGMMA.exact_matvec * experts
        pays = jobs * cost > 2 * experts * _DENSE_STEP_COST
        return Method.DENSE if crowded and pays else Method.MATVEC
    in_use = experts * (1 - (1 - min(used / experts, 1)) ** tokens)
    # The matvec decodes more quickly, except that MXFP4 has a short cut to the tensor cores.
    alone = jobs * cost * (0.95 if up.qtype is QType.MXFP4 else 0.75)
    return Method.MATVEC if alone <= _GROUPING_COST + in_use * cost else Method.TENSOR_CORES
