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
    EIGHT_BITS = enum.auto()  # Rounds both operands to int8, or takes FP8, for the 8-bit GEMM.
    DENSE = enum.auto()  # Decodes them into scratch, for XLA's GEMM.


# The CUDA matvec reads blocks once for this many tokens, and other weights once for each token.
_BATCH_TOKENS = 4
# For more it reads small weights again, from the L2 cache, which saves the tensor cores' launches.
_MATVEC_TOKENS = 16
_SMALL_VALUES, _SMALL_FLOAT_BYTES = 4 << 20, 2 << 20
_EXACT_F32_TOKENS = 2  # Beyond this XLA is faster, since it has nothing to decode,
_MOST_TF32_ROWS = 512  # unless there are as few rows as a router has.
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


# The 8-bit GEMM's tiles are this many tokens by as many rows, and it pads columns to as many.
_GEMM_TILE = 256
_MOST_GEMM_COLUMNS = 1 << 17  # Of all matrices together, so that a tile of each fits its workspace.
# Below these, rounding the weights to int8 costs more than it saves, or tiles leave an H200 idle.
_INT8_TOKENS, _INT8_COLUMNS, _GEMM_TILES = 896, 1536, 56
# So many rows without a gate are likely a vocabulary's. Their errors go straight into the logits,
# and in int8 would count half as much as those of all the layers together.
_VOCABULARY_ROWS = 32_000
_FP8_TOKENS = 256
# For each expert. Experts in blocks keep bfloat16: in int8, a trained model is less accurate than
# under llama.cpp.
_ROUTED_FP8_TOKENS = 96


def _fits_int8(w: Stack, gate: Stack | None = None) -> bool:
    matrices, rows, columns = w.shape
    return (
        all(own.format.block_size > 1 for own in (w, gate) if own)
        and rows % 8 == 0
        and (gate is not None or rows < _VOCABULARY_ROWS)
        and matrices * (columns + _GEMM_TILE) <= _MOST_GEMM_COLUMNS
    )


def _fits_fp8(w: Stack) -> bool:
    return w.shape[1] % 32 == 0 and w.shape[2] % 16 == 0 and w.shape[2] <= _MOST_GEMM_COLUMNS


def gemm_pays(target: Target, tokens: int, w: Stack, gate: Stack | None, fewest: int) -> bool:
    """Whether there are the `fewest` tokens for each matrix, and tiles enough to fill a card."""
    if any(map(symbolic.is_symbolic, (tokens, *w.shape))):
        return False
    matrices, rows, columns = w.shape
    tiles = matrices * tokens * rows * (2 if gate else 1) / _GEMM_TILE**2
    rounds = w.format.block_size > 1
    if rounds and (columns < _INT8_COLUMNS or native.xla_has_faster_cores(target.path)):
        return False
    return tokens >= fewest and tiles >= _GEMM_TILES


def fp8_method(target: Target, tokens: int, w: Stack, gate: Stack | None) -> Method:
    pays = gemm_pays(target, tokens, w, gate, _FP8_TOKENS)
    return Method.EIGHT_BITS if pays and _fits_fp8(w) else Method.TENSOR_CORES


def takes_fp8_experts(target: Target, ids: tuple[int, ...], w: Stack, gate: Stack | None) -> bool:
    """With few tokens for each, memory sets the time, and `mul_mat_id` is as fast."""
    jobs = math.prod(ids)
    if symbolic.is_symbolic(jobs) or not native.has_fp8_cores():
        return False
    return gemm_pays(target, jobs // w.shape[0], w, gate, _ROUTED_FP8_TOKENS) and _fits_fp8(w)


def _suits_tf32(w: Stack, gate: Stack | None) -> bool:
    """Whether the tensor cores have an exact kernel for these weights, as for a router's."""
    if gate or w.qtype is not QType.F32 or any(map(symbolic.is_symbolic, w.shape)):
        return False
    return max(w.shape[:2]) <= _MOST_TF32_ROWS and w.shape[2] % 16 == 0


def method(target: Target, tokens: int, w: Stack, gate: Stack | None, exact: bool) -> Method:
    if target.platform == "cpu":
        return Method.MATVEC
    if symbolic.is_symbolic(tokens):
        return Method.DENSE if exact else Method.TENSOR_CORES
    if _suits_matvec(tokens, w, exact):
        return Method.MATVEC
    if exact:
        return Method.TENSOR_CORES if _suits_tf32(w, gate) else Method.DENSE
    if gemm_pays(target, tokens, w, gate, _INT8_TOKENS) and _fits_int8(w, gate):
        return Method.EIGHT_BITS
    has_kernel = tokens <= _MMA_TOKENS or native.has_wgmma(target.path)
    return Method.TENSOR_CORES if has_kernel else Method.DENSE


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
MOST_JOINED_PRODUCTS = 4


# CUDA's small-batch kernel takes all products of up to this many tokens, if their sums fit its
# workspace; see ffi/cuda/matmul/small_batch.
_SMALL_BATCH_TOKENS = 16
_MOST_SUMS = 60 << 20
_SPLIT_COLUMNS = 1024  # Of blocks. Floats have as many bytes.


def _is_small_batch(product: Any) -> bool:
    if product.name != "mul_mat" or product.exact or symbolic.is_symbolic(product.x.size):
        return False
    (matrices, tokens, columns), rows = product.x.shape, product.w.shape[1]
    formats = [w.format for w in (product.w, product.gate) if w]
    widths = [_SPLIT_COLUMNS // (1 if f.block_size > 1 else f.block_bytes) for f in formats]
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
        and any(other.tensor_cores and not (other.gate or other.exact) for other in others)
    )


def follows_to_gemm(product: Any, others: Sequence[Any]) -> bool:
    """The same for a product that has too few rows for the 8-bit GEMM."""
    fits = _fits_fp8 if product.rounds_to_fp8 else _fits_int8
    return (
        not (product.eight_bits or product.exact)
        and any(other.eight_bits and _can_join(other, product) for other in others)
        and fits(product.w)
    )


def absorbs_norm(product: Any) -> bool:
    """Whether the product's kernel can normalize its own activations."""
    if product.rounds_to_fp8:
        return product.eight_bits and product.x_scale is None
    if product.tensor_cores:
        # Without experts the tiled kernel could too, but Q, K and V would each repeat the norm.
        return (
            product.eight_bits or product.exact or product.groups_jobs or _is_small_batch(product)
        )
    return bool(product.x.shape[-1] <= _ONE_PASS_COLUMNS)


def absorbs_factor(product: Any) -> bool:
    """Whether `mul_mat`'s kernel can multiply its results by a number, without a residual."""
    has_epilogue = not product.tensor_cores or product.exact or _is_small_batch(product)
    return product.residual is None and has_epilogue


def takes_shared_expert(target: Target, block: Any) -> bool:
    """Whether `moe`'s launches also run its shared expert, which is otherwise two `mul_mat`s."""
    if target.platform == "cpu":
        return True
    pairs = (block.up, block.gate), (block.shared_up, block.shared_gate)
    return _joins_experts(
        block, pairs, (block.x.shape[1], block.down.shape[2], block.shared_down.shape[1])
    )


def _joins_experts(block: Any, pairs: Sequence[tuple[Any, Any]], columns: Sequence[int]) -> bool:
    """The experts' matvec launches read the other weights once for each token."""
    return (
        not symbolic.is_symbolic(block.x.shape[0])
        and block.x.shape[0] <= _BATCH_TOKENS
        and not (block.tensor_cores or block.exact)
        and all(gate is None or gate.qtype is up.qtype for up, gate in pairs)
        and max(columns) <= _ONE_PASS_COLUMNS
    )


def _can_join(first: Any, other: Any) -> bool:
    """Whether two products of the same kind read the same activations, and end without a GLU."""
    if type(first) is not type(other) or first.gate or other.gate:
        return False
    if first.rounds_to_fp8:
        is_alike = first.x_scale == other.x_scale
    else:
        is_alike = first.residual is None and other.residual is None
    return bool(is_alike and first.x == other.x and first.x.shape[0] == 1)


def share_a_launch(target: Target, products: Sequence[Any]) -> bool:
    """Whether these products can run as one, which prepares their activations once."""
    has_one_input = len({(p.x, p.gain, p.epsilon) for p in products}) == 1
    if target.platform == "cpu":
        return has_one_input
    if len(products) > MOST_JOINED_PRODUCTS or not all(_can_join(products[0], p) for p in products):
        return False
    if any(p.eight_bits for p in products):
        return has_one_input and all(p.eight_bits for p in products)
    if products[0].tensor_cores:
        return has_one_input and all(p.tensor_cores and _is_small_batch(p) for p in products)
    return all(
        p.x.shape[-1] <= _ONE_PASS_COLUMNS
        and not p.tensor_cores
        and not (p.exact and p.w.format.block_size > 1)
        for p in products
    )


def run_beside_experts(block: Any, products: Sequence[Any]) -> bool:
    """Whether two calls of `mul_mat` can take the places of a shared expert's products in `moe`."""
    pairs = (block.up, block.gate), *((own.w, own.gate) for own in products)
    columns = block.x.shape[1], block.down.shape[2], *(own.x.shape[2] for own in products)
    return (
        block.shared_up is None
        and not any(
            own.tensor_cores or own.exact or own.x.shape[0] > 1 or own.x.shape[1] > _BATCH_TOKENS
            for own in products
        )
        and _joins_experts(block, pairs, columns)
    )


# The elementwise kernel interprets a program, whereas XLA compiles it but ends the native call. On
# an H200 the two break even near this many elements. On a CPU, XLA's code is always a nanosecond or
# two quicker for each element, which up to this size is little beside the products around it.
_MOST_ELEMENTS = {"cpu": 1 << 14, "cuda": 1 << 16}


def takes_elementwise(target: Target, elements: int) -> bool:
    return 0 < elements <= _MOST_ELEMENTS[target.platform]
