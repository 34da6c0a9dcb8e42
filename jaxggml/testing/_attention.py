"""References for attention and its parts."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxggml._core.array import QuantizedArray
from jaxggml.testing._weights import Floats, Weights, dequantize


def rope(
    x: ArrayLike, cos: ArrayLike, sin: ArrayLike, interleaved: bool = False, start: int = 0
) -> Floats:
    """`jaxggml.rope` in float64: each pair of a head turns as a complex number."""
    heads, turns = dequantize(x).copy(), dequantize(cos) + 1j * dequantize(sin)
    pairs = np.arange(turns.shape[-1])
    a, b = np.add(start, (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, len(pairs) + pairs))
    turned = (heads[..., a] + 1j * heads[..., b]) * turns[..., None, :]
    heads[..., a], heads[..., b] = turned.real, turned.imag
    return heads


def hadamard(x: ArrayLike, width: int) -> Floats:
    """Each `width` columns times the orthonormal Hadamard matrix, as in `jaxggml.rope_store`."""
    values, numbers = dequantize(x), np.arange(width)
    matrix = (-1.0) ** np.bitwise_count(numbers[:, None] & numbers) / math.sqrt(width)
    return dequantize((values.reshape(-1, width) @ matrix).reshape(values.shape))


_turned_back = functools.partial(hadamard, width=32)  # A keyword below hides the function's name.


def _slopes(max_bias: float, heads: int) -> Floats:
    power = 2 ** math.floor(math.log2(heads))
    first, second = 2 ** (-max_bias / power), 2 ** (-max_bias / 2 / power)
    return np.array(
        [first ** (h + 1) if h < power else second ** (2 * (h - power) + 1) for h in range(heads)]
    )


def soft_max(
    x: ArrayLike,
    scale: float = 1.0,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    max_bias: float = 0.0,
    sinks: ArrayLike | None = None,
) -> Floats:
    """`jaxggml.soft_max` in float64."""
    logits, added = dequantize(x), dequantize(0 if bias is None else bias)
    by_head = (-1, 1, 1) if logits.ndim >= 3 else ()
    shown = np.asarray(True if mask is None else mask) & (added != -np.inf)
    slopes = _slopes(max_bias, logits.shape[-3] if by_head else 1).reshape(by_head)
    z = scale * np.where(shown, logits, 0) + slopes * np.where(shown, added, -np.inf)
    total = np.logaddexp.reduce(z, -1, keepdims=True)
    if sinks is not None:
        total = np.logaddexp(total, dequantize(sinks).reshape(by_head))
    return dequantize(np.exp(z - np.where(total == -np.inf, 0, total)))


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
    return_residual: bool = False,
) -> Any:
    """`jaxggml.flash_attn` in float64, for finite keys and values."""
    queries, v = dequantize(q), k if v is None else v
    # Other caches are only read in parts, by an index of two axes, so they may be made on demand.
    caches: list[Any] = [dequantize(c) if isinstance(c, QuantizedArray) else c for c in (k, v)]
    if unbatched := queries.ndim == 3:
        queries = queries[None]
        caches = [cache[None] for cache in caches] if query_starts is None else caches
    (rows, tokens, heads, _), (pages, page_size) = queries.shape, caches[0].shape[:2]
    # Each sequence's row of `queries`, and its tokens there.
    places = [(row, slice(0, tokens)) for row in range(rows)]
    if query_starts is not None:
        places = [
            (0, slice(*ends)) for ends in itertools.pairwise(np.asarray(query_starts).tolist())
        ]
    table = np.arange(pages)[:, None] if page_table is None else np.asarray(page_table)
    whole = rows, heads, tokens, (capacity := table.shape[1] * page_size)
    biases = None if bias is None else np.broadcast_to(bias, whole)
    shown = np.broadcast_to(True if mask is None else mask, whole)

    def per_sequence(numbers: ArrayLike | None, default: int) -> Any:
        return np.broadcast_to(default if numbers is None else numbers, len(places)).tolist()

    offsets, q_lengths = per_sequence(q_offset, 0), per_sequence(query_seq_lengths, tokens)
    kv_lengths = per_sequence(key_value_seq_lengths, capacity)
    window = 2**50 if local_window_size is None else local_window_size
    before, after = np.broadcast_to(window, 2).tolist()
    after = 0 if is_causal else after

    y = np.zeros((rows, tokens, heads, caches[1].shape[3] if value_size is None else value_size))
    residual = np.zeros(y.shape[:3]) + dequantize(-np.inf if sinks is None else sinks)
    for b, (row, own) in enumerate(places):
        steps = np.arange(own.stop - own.start)[:, None]
        end = min(kv_lengths[b], offsets[b] + len(steps) + after, capacity)
        positions = np.arange(min(max(offsets[b] - before, 0), capacity), max(end, 0))
        ids = table[b, positions // max(page_size, 1)]
        positions, ids = (x[(ids >= 0) & (ids < pages)] for x in (positions, ids))
        keys, values = (dequantize(cache[ids, positions % max(page_size, 1)]) for cache in caches)
        ahead = positions - (offsets[b] + steps)
        seen = (-before <= ahead) & (ahead <= after) & (steps < q_lengths[b])
        logits = _logits(queries[row, own], keys, scale, softcap)
        if biases is not None or max_bias:
            added = (
                -abs(ahead) if biases is None else dequantize(biases[row, :, own][..., positions])
            )
            logits += _slopes(max_bias, heads)[:, None, None] * added
        logits = np.where(seen & shown[row, :, own][..., positions], logits, -np.inf)
        y[row, own], residual[row, own] = _mix(logits, values[..., : y.shape[3]], sinks)
    if unbatched:
        y, residual = y[0], residual[0]
    if hadamard and isinstance(v, QuantizedArray) and v.qtype.block_size > 1:
        y = _turned_back(y)
    return (y, residual) if return_residual else y


def _logits(q: Floats, k: Floats, scale: float | None, softcap: float | None) -> Floats:
    """`[H, T, S]`, of one sequence."""
    (tokens, heads, columns), (positions, kv_heads, _) = q.shape, k.shape
    grouped = q.swapaxes(0, 1).reshape(kv_heads, heads // kv_heads * tokens, columns)
    logits = (grouped @ k.transpose(1, 2, 0)).reshape(heads, tokens, positions)
    logits *= columns**-0.5 if scale is None else scale
    return softcap * np.tanh(logits / softcap) if softcap else logits


def _mix(logits: Floats, v: Floats, sinks: ArrayLike | None) -> tuple[Floats, Floats]:
    """One sequence's result `[T, H, Dv]` and residual `[T, H]`."""
    (heads, tokens, positions), kv_heads = logits.shape, v.shape[1]
    sink = np.broadcast_to(dequantize(-np.inf if sinks is None else sinks), heads)[:, None, None]
    peak = np.maximum(logits.max(-1, keepdims=True, initial=-np.inf), sink)
    base = np.where(peak == -np.inf, 0, peak)
    weights = np.exp(logits - base)
    total = np.where(peak == -np.inf, 1, weights.sum(-1, keepdims=True) + np.exp(sink - base))
    grouped = (weights / total).reshape(kv_heads, heads // kv_heads * tokens, positions)
    y = (grouped @ v.swapaxes(0, 1)).reshape(heads, tokens, v.shape[2])
    return y.swapaxes(0, 1), (peak + np.log(total))[..., 0].T
