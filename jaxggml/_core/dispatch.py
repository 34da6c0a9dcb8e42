"""Kernel choice: which kernel takes a call, what it absorbs, and what is left to XLA.

Every threshold that depends on the speed of a processor is here. The kernels' own planners choose
only how to tile the work that they are given.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

from jaxggml._core import native, symbolic
from jaxggml._core.native import Target
from jaxggml._core.qtype import QType
from jaxggml._core.stack import Stack


class Method(enum.Enum):
    MATVEC = enum.auto()  # Reads the weights once for each token. The CPU has only this method.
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


def method(target: Target, tokens: int, w: Stack, exact: bool) -> Method:
    if target.platform == "cpu":
        return Method.MATVEC
    if symbolic.is_symbolic(tokens):
        return Method.DENSE if exact else Method.TENSOR_CORES
    most = _WGMMA if native.has_wgmma(target.path) else _MMA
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


def routed_method(
    target: Target, ids: tuple[int, ...], up: Stack, gate: Stack | None, exact: bool
) -> Method:
    """For ids of shape `[T, k]`, if the routing is even. Under any other, more tokens share."""
    if target.platform == "cpu":
        return Method.MATVEC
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


def keeps_activations(target: Target, tokens: int, has_scale: bool) -> bool:
    """Whether `fp8_matmul` is `mul_mat`: for one token, that is one launch, and as fast."""
    return target.platform == "cuda" and tokens == 1 and not has_scale


def takes_float_dot(tokens: int) -> bool:
    """Whether `fuse` takes a `dot` with float weights from XLA, as an exact matvec."""
    return tokens <= _WGMMA.exact_f32_matvec


# The matvec holds this many activations in shared memory on every card; see kOnePassColumns.
_ONE_PASS_COLUMNS = 8192
_MOST_JOINED_MATVECS = 4


def absorbs_norm(product: Any) -> bool:
    """Whether the product's kernel can normalize its own activations."""
    return not product.tensor_cores and product.x.shape[-1] <= _ONE_PASS_COLUMNS


def takes_shared_expert(target: Target, block: Any) -> bool:
    """Whether `moe`'s launches also run its shared expert, which is otherwise two `mul_mat`s."""
    if target.platform == "cpu":
        return True
    # It joins the matvec's launches, which read its weights once for each token.
    pairs = (block.up, block.gate), (block.shared_up, block.shared_gate)
    columns = (block.x.shape[1], block.down.shape[2], block.shared_down.shape[1])
    return (
        block.x.shape[0] == 1
        and not (block.tensor_cores or block.exact)
        and all(gate is None or gate.qtype is up.qtype for up, gate in pairs)
        and max(columns) <= _ONE_PASS_COLUMNS
    )


def share_a_launch(target: Target, products: Sequence[Any]) -> bool:
    """Whether these calls of `mul_mat` can run as one, which prepares their activations once."""
    if target.platform == "cpu":
        return len({(p.x, p.gain, p.epsilon) for p in products}) == 1
    return len(products) <= _MOST_JOINED_MATVECS and all(
        p.x == products[0].x
        and p.x.size == p.x.shape[-1] <= _ONE_PASS_COLUMNS
        and not (p.tensor_cores or p.exact or p.gate or p.residual)
        for p in products
    )


# The elementwise kernel interprets a program, whereas XLA compiles it but ends the native call. On
# an H200 the two break even near this many elements. On a CPU, XLA's code is always a nanosecond or
# two quicker for each element, which up to this size is little beside the products around it.
_MOST_ELEMENTS = {"cpu": 1 << 14, "cuda": 1 << 16}


def takes_elementwise(target: Target, elements: int) -> bool:
    return 0 < elements <= _MOST_ELEMENTS[target.platform]
