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
_MATVEC_TOKENS = 16
_SMALL_VALUES, _SMALL_FLOAT_BYTES = 4 << 20, 2 << 20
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
_MOST_STAGING_COST = 1.5e6  # For each expert in use.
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
    alone = jobs * cost * (1 if up.qtype is QType.MXFP4 else 0.85)
    grouped = _GROUPING_COST + in_use * (cost + min(0.4 * cost, _MOST_STAGING_COST))
    return Method.MATVEC if alone <= grouped else Method.TENSOR_CORES


def keeps_activations(target: Target, tokens: int, has_scale: bool) -> bool:
    """Whether `fp8_matmul` is `mul_mat`: for one token, that is one launch, and as fast."""
    return target.platform == "cuda" and tokens == 1 and not has_scale


def takes_float_dot(tokens: int) -> bool:
    """Whether `fuse` takes a `dot` with float weights from XLA, as an exact matvec."""
    return tokens <= _EXACT_F32_TOKENS


# The matvec holds this many activations in shared memory on every card; see kOnePassColumns.
_ONE_PASS_COLUMNS = 8192
_MOST_JOINED_PRODUCTS = 4


# CUDA's small-batch kernel takes all products of up to this many tokens, if their sums fit its
# workspace; see ffi/cuda/matmul/small_batch.
_SMALL_BATCH_TOKENS = 16
_MOST_SUMS = 60 << 20


def _is_small_batch(product: Any) -> bool:
    stacks = [getattr(product, name, None) for name in ("w", "gate")]
    if product.name != "mul_mat" or symbolic.is_symbolic(product.x.size):
        return False
    (matrices, tokens, columns), rows = product.x.shape, product.w.shape[1]
    widths = [1024 // (1 if w.format.block_size > 1 else w.format.block_bytes) for w in stacks if w]
    sums = matrices * tokens * (rows + 1) * sum(-(-columns // width) for width in widths)
    return bool(tokens <= _SMALL_BATCH_TOKENS and columns % 16 == 0 and sums <= _MOST_SUMS)


def follows_to_tensor_cores(product: Any, others: Sequence[Any]) -> bool:
    """Whether a small matvec is better off in the launch of `others`, which read the same input."""
    is_free = not (product.tensor_cores or product.exact or product.gate)
    return (
        is_free
        and product.w.format.block_size > 1
        and _is_small_batch(product)
        and product.x.shape[1] > _BATCH_TOKENS
        and any(other.tensor_cores and not other.gate for other in others)
    )


def absorbs_norm(product: Any) -> bool:
    """Whether the product's kernel can normalize its own activations."""
    if product.tensor_cores:
        return _is_small_batch(product)
    return bool(product.x.shape[-1] <= _ONE_PASS_COLUMNS)


def absorbs_factor(product: Any) -> bool:
    """Whether `mul_mat`'s kernel can multiply its results by a number, without a residual."""
    return product.residual is None and (not product.tensor_cores or _is_small_batch(product))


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
    has_one_input = len({(p.x, p.gain, p.epsilon) for p in products}) == 1
    if target.platform == "cpu":
        return has_one_input
    if len(products) > _MOST_JOINED_PRODUCTS or any(
        p.x != products[0].x or p.x.shape[0] != 1 or p.gate or p.residual for p in products
    ):
        return False
    if products[0].tensor_cores:
        return has_one_input and all(p.tensor_cores and _is_small_batch(p) for p in products)
    return all(
        p.x.shape[-1] <= _ONE_PASS_COLUMNS
        and not p.tensor_cores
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
