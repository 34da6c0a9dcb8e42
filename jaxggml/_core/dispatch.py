"""Kernel choice: which kernel takes a call, what it absorbs, and what is left to XLA.

The thresholds that shape a plan are here. Within a step, the native planners choose how to tile the
work, and which of a method's kernels suits its shape and the card.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any

from jaxggml._core import native, symbolic
from jaxggml._core.native import Target
from jaxggml._core.qtype import QType
from jaxggml._core.stack import Stack


class Method(enum.Enum):
    MATVEC = enum.auto()  # Rounds few tokens' activations to 8 bits. The CPU has only this method.
    TENSOR_CORES = enum.auto()  # Decodes the weights in registers.
    DENSE = enum.auto()  # Decodes them into scratch, for XLA's GEMM.


# The CUDA matvec reads blocks once for this many tokens, and other weights once for each token.
_BATCH_TOKENS = 4
# For more it reads small weights again, from the L2 cache, which saves the tensor cores' launches.
# On an H200, that pays for a layer of such weights, though not for every product alone.
_MATVEC_TOKENS = 16
_SMALL_VALUES, _SMALL_FLOAT_BYTES = 12 << 20, 2 << 20
_EXACT_F32_TOKENS = 2  # Beyond this XLA is faster, since it has nothing to decode.
# Without `wgmma`, XLA's GEMM is faster for more. Measured on an H100 with its Ampere path forced.
_MMA_TOKENS = 256


def _suits_matvec(tokens: int, w: Stack, exact: bool) -> bool:
    values = symbolic.known_or(math.prod(w.shape), 1 << 40)
    if w.format.block_size > 1:
        is_small, at_once = values <= _SMALL_VALUES, _BATCH_TOKENS
    else:
        is_small, at_once = values * w.format.block_bytes <= _SMALL_FLOAT_BYTES, 1
    # At the highest precision, the other way is to decode the weights into memory.
    if is_small or (exact and w.qtype is not QType.F32):
        return tokens <= _MATVEC_TOKENS
    return tokens <= (_EXACT_F32_TOKENS if exact else at_once)


def method(target: Target, tokens: int, w: Stack, exact: bool) -> Method:
    if target.platform == "cpu":
        return Method.MATVEC
    if symbolic.is_symbolic(tokens):
        return Method.DENSE if exact else Method.TENSOR_CORES
    if _suits_matvec(tokens, w, exact):
        return Method.MATVEC
    has_kernel = tokens <= _MMA_TOKENS or native.has_wgmma(target.path)
    return Method.TENSOR_CORES if has_kernel and not exact else Method.DENSE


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
        crowded = jobs > _MATVEC_TOKENS * experts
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
    return tokens <= _EXACT_F32_TOKENS


# The matvec holds this many activations in shared memory on every card; see kOnePassColumns.
_ONE_PASS_COLUMNS = 8192
_MOST_JOINED_MATVECS = 4


def absorbs_norm(product: Any) -> bool:
    """Whether the product's kernel can normalize its own activations."""
    return not product.tensor_cores and product.x.shape[-1] <= _ONE_PASS_COLUMNS


def absorbs_factor(product: Any) -> bool:
    """Whether `mul_mat`'s kernel can multiply its results by a number, without a residual."""
    return not product.tensor_cores and product.residual is None


def takes_shared_expert(target: Target, block: Any) -> bool:
    """Whether `moe`'s launches also run its shared expert, which is otherwise two `mul_mat`s."""
    if target.platform == "cpu":
        return True
    # It joins the matvec's launches, which read its weights once for each token.
    pairs = (block.up, block.gate), (block.shared_up, block.shared_gate)
    columns = (block.x.shape[1], block.down.shape[2], block.shared_down.shape[1])
    return (
        not symbolic.is_symbolic(block.x.shape[0])
        and block.x.shape[0] <= _BATCH_TOKENS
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
        and p.x.shape[0] == 1
        and p.x.shape[-1] <= _ONE_PASS_COLUMNS
        and not (p.tensor_cores or p.gate or p.residual)
        and not (p.exact and p.w.format.block_size > 1)
        for p in products
    )


def continues_store(target: Target, attention: Any) -> bool:
    """Whether `flash_attn`'s kernel may also do the work of the `rope_store` before it."""
    return target.platform == "cuda" and attention.q.shape[1] == 1


# The elementwise kernel interprets a program, whereas XLA compiles it but ends the native call. On
# an H200 the two break even near this many elements. On a CPU, XLA's code is always a nanosecond or
# two quicker for each element, which up to this size is little beside the products around it.
_MOST_ELEMENTS = {"cpu": 1 << 14, "cuda": 1 << 16}


def takes_elementwise(target: Target, elements: int) -> bool:
    return 0 < elements <= _MOST_ELEMENTS[target.platform]
