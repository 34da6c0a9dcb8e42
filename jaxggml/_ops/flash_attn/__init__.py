"""`flash_attn`: attention over a cache that stays in its blocks."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks, symbolic
from jaxggml._core.array import QuantizedArray
from jaxggml._core.checks import MAX_INDEX, PrecisionLike, Weights
from jaxggml._core.declaration import Shape
from jaxggml._core.qtype import CACHE_TYPES
from jaxggml._core.stack import Stack, Table
from jaxggml._ops import logits, sequences
from jaxggml._ops.flash_attn.declaration import ANY_DISTANCE
from jaxggml._ops.flash_attn.operation import FlashAttn
from jaxggml._ops.hadamard import VALUE_WIDTH, is_in_blocks

_OP = "flash_attn"
_MOST_COLUMNS = {"k": 576, "v": 512}
_MOST_POSITIONS = 2**30


def flash_attn(
    q: ArrayLike,
    k: Weights,
    v: Weights | None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    value_size: int | None = None,
    page_table: ArrayLike | None = None,
    query_starts: ArrayLike | None = None,
    q_offset: ArrayLike = 0,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    max_bias: float = 0.0,
    sinks: ArrayLike | None = None,
    hadamard: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    return_residual: bool = False,
    implementation: str | None = None,
) -> Any:
    """`jax.nn.dot_product_attention`, for keys and values in any type that a cache can have.

    A query that sees no position gives zeros. What a hidden position holds has no effect.

    Args:
        q: `[B, T, H, D]`. Without the B axis here and in `k` and `v`, the result lacks it too.
        k: `[B, S, Hkv, D]`. Each `H / Hkv` consecutive query heads share one head of the cache.
        v: `[B, S, Hkv, Dv]`, or None for latent attention.
        bias: Added to the logits, and broadcast to `[B, H, T, S]`. Minus infinity hides.
        mask: Booleans that broadcast to `[B, H, T, S]`. False hides.
        value_size: Without `v`, the values are this many of the keys' first columns.
        page_table: `[B, P]`, the ids of each sequence's pages. `k` and `v` are then pools
            `[pages, page_size, Hkv, D]`, and S is `P * page_size`. An id that is out of range hides
            its page.
        query_starts: `[B + 1]`. `q` is then `[tokens, H, D]`, and sequence b has the tokens from
            entry b up to entry b + 1. Others give zeros. A mask or a bias is `[H, tokens, S]`.
        q_offset: Query t sits at position `q_offset + t`. A scalar or `[B]`.
        scale: Multiplies the dot products; by default `1 / sqrt(D)`.
        is_causal: Hides the positions after a query's own.
        query_seq_lengths: A scalar or `[B]`. The queries from there on give zeros.
        key_value_seq_lengths: A scalar or `[B]`. Hides the positions from there on.
        local_window_size: How many positions a query sees `(before, after)` its own.
        softcap: Turns a scaled product x into `softcap * tanh(x / softcap)`, before the bias.
        max_bias: Turns on ALiBi. Each head's slope multiplies `bias` or, if there is none, minus
            the distance between the query and the position.
        sinks: `[H]`, a further logit for each head, whose value is zero.
        hadamard: Whether `rope_store(..., hadamard=True)` wrote the cache. If `v` is in a block
            format, the result is then transformed back.
        precision: As in `mul_mat`.
        preferred_element_type: The result's type; by default that of `q`.
        return_residual: Whether to also return the logits' logsumexp, `float32[B, T, H]`.
        implementation: JAX's "xla" or "cudnn", so that its calls carry over. It has no effect.

    Returns:
        `[B, T, H, Dv]`, or with `return_residual`, that and the logsumexp.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"{_OP}: unknown implementation {implementation!r}; known: xla, cudnn")
    queries = checks.as_floats(_OP, "q", q)
    keys, values = _as_cache("k", k), None if v is None else _as_cache("v", v)
    ragged, paged = query_starts is not None, page_table is not None
    _check_ranks(
        queries.shape, keys.shape, (keys if values is None else values).shape, ragged, paged
    )
    rows, (tokens, heads, _) = math.prod(queries.shape[:-3]), queries.shape[-3:]
    starts = None if query_starts is None else sequences.as_query_starts(_OP, query_starts, tokens)
    count = rows if starts is None else len(starts) - 1
    table = None if page_table is None else sequences.as_page_table(_OP, page_table, count)
    shape = rows, heads, tokens, keys.shape[-3] * (1 if table is None else table.shape[1])
    _check_sizes(shape, count, keys.shape, paged)
    columns = _value_size(value_size, keys, values)
    turns = hadamard and is_in_blocks(keys if values is None else values)
    if turns and columns % VALUE_WIDTH:
        raise ValueError(
            f"{_OP}: with hadamard, value_size must be a multiple of 32, got {columns}"
        )
    back, ahead = _reach(local_window_size)
    # A constant offset spares the kernels a load.
    constant = isinstance(q_offset, int | np.integer) and abs(int(q_offset)) < _MOST_POSITIONS
    default_scale = 1 / math.sqrt(queries.shape[-1] or 1)
    checked_sinks = logits.as_sinks(_OP, sinks, shape[1])
    call = FlashAttn(
        q=queries,
        k=Stack.of(keys),
        v=None if values is None else Stack.of(values),
        page_table=table,
        query_starts=starts,
        q_offsets=None if constant else _per_sequence("q_offset", q_offset, count),
        q_lengths=sequences.as_lengths(_OP, "query_seq_lengths", query_seq_lengths, count, ragged),
        kv_lengths=_per_sequence("key_value_seq_lengths", key_value_seq_lengths, count),
        mask=logits.as_mask(_OP, mask, shape),
        bias=logits.as_bias(_OP, bias, shape),
        sinks=None if checked_sinks is None else checked_sinks[None],
        value_size=columns,
        scale=checks.as_constant(_OP, "scale", default_scale if scale is None else scale),
        softcap=checks.as_constant(_OP, "softcap", 0 if softcap is None else softcap, lowest=0),
        max_bias=checks.as_constant(_OP, "max_bias", max_bias, lowest=0),
        q_offset=int(np.asarray(q_offset)) if constant else 0,
        reach_back=back,
        reach_ahead=0 if is_causal else ahead,
        exact=checks.is_exact(_OP, precision),
        dtype=checks.result_dtype(_OP, queries, preferred_element_type),
        gives_logsumexp=bool(return_residual),
        hadamard_width=VALUE_WIDTH if turns else 1,
    )
    out, logsumexp = call() if queries.ndim == 4 else _as_one_row(call)
    return out if logsumexp is None else (out, logsumexp)


@functools.partial(jax.jit, inline=True)  # Under jit, giving the caches an axis copies nothing.
def _as_one_row(call: FlashAttn) -> Any:
    """For ragged tokens, or one sequence."""
    lacking = {"q": call.q} | ({"k": call.k, "v": call.v} if call.query_starts is None else {})
    results = call.replace(**jax.tree.map(lambda x: x[None], lacking))()
    return jax.tree.map(lambda y: y.squeeze(0), results)


def _as_cache(name: str, cache: Weights) -> Table:
    checked = checks.as_weights(_OP, name, cache)
    if isinstance(checked, QuantizedArray) and checked.qtype not in CACHE_TYPES:
        known = ", ".join(map(str, CACHE_TYPES))
        raise TypeError(f"{_OP}: {name} is {checked.qtype}, but a cache must be one of {known}")
    if checked.ndim and checked.shape[-1] > _MOST_COLUMNS[name]:
        raise ValueError(
            f"{_OP}: heads of {name} hold at most {_MOST_COLUMNS[name]} values, got {checked.shape}"
        )
    return checked


def _check_ranks(q: Shape, k: Shape, v: Shape, ragged: bool, paged: bool) -> None:
    shapes = f"got q {q}, k {k} and v {v}"
    ranks = [(3, 4)] if ragged else [(4, 4)] if paged else [(4, 4), (3, 3)]
    if not (
        (len(q), len(k)) in ranks
        and (q[-1], v[:-1]) == (k[-1], k[:-1])
        and (ragged or paged or q[:-3] == k[:-3])
    ):
        tokens, cells = "tokens" if ragged else "B, T", "pages, page_size" if paged else "B, S"
        raise ValueError(
            f"{_OP}: needs q [{tokens}, H, D], k [{cells}, Hkv, D] and v [{cells}, Hkv, Dv], "
            f"{shapes}"
        )
    if any(map(symbolic.is_symbolic, (*q[-3:], *k[-3:]))):
        raise ValueError(f"{_OP}: only B can be symbolic, {shapes}")
    if k[-2] == 0 or q[-2] % k[-2]:
        raise ValueError(f"{_OP}: the cache's heads must divide the query heads, {shapes}")


def _check_sizes(shape: Shape, count: int, k: Shape, paged: bool) -> None:
    """For logits of this shape, and `count` sequences."""
    rows, heads, tokens, capacity = shape
    if not paged and math.prod(k[:-3]) != count:
        raise ValueError(f"{_OP}: query_starts has {count} sequences, but k has shape {k}")
    totals = count * capacity, math.prod(k[:-2]), rows * tokens * heads
    if max(capacity, tokens) > _MOST_POSITIONS or any(
        symbolic.exceeds(n, MAX_INDEX) for n in totals
    ):
        raise ValueError(
            f"{_OP}: T and S are at most 2**30, and B * S and B * T * H are below 2**31, got "
            f"B = {count}, T = {tokens}, H = {heads} and S = {capacity}, with k {k}"
        )


def _value_size(given: int | None, keys: Table, values: Table | None) -> int:
    if values is not None:
        if given not in (None, values.shape[-1]):
            raise ValueError(f"{_OP}: value_size is {given}, but v has shape {values.shape}")
        return values.shape[-1]
    most = min(keys.shape[-1], _MOST_COLUMNS["v"])
    if not (isinstance(given, int | np.integer) and 0 <= given <= most):
        raise ValueError(
            f"{_OP}: without v, value_size must say how many of the keys' columns are the values: "
            f"a static integer up to {most}; got {given!r}"
        )
    return int(given)


def _reach(window: int | tuple[int, int] | None) -> tuple[int, int]:
    if window is None:
        return ANY_DISTANCE, ANY_DISTANCE
    sides = tuple(window) if isinstance(window, tuple | list) else (window, window)
    if len(sides) != 2 or not all(isinstance(s, int | np.integer) and s >= 0 for s in sides):
        raise ValueError(
            f"{_OP}: local_window_size must be one or two static integers from 0 up, got {window!r}"
        )
    return min(int(sides[0]), ANY_DISTANCE), min(int(sides[1]), ANY_DISTANCE)


def _per_sequence(name: str, numbers: ArrayLike | None, count: int) -> jax.Array | None:
    return None if numbers is None else checks.per_sequence(_OP, name, numbers, count)
