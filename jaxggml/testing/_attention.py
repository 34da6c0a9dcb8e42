"""References for attention and its parts."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxggml._core.array import QuantizedArray
from jaxggml.testing._weights import Floats, Weights, dequantize


def rope(x: ArrayLike, cos: ArrayLike, sin: ArrayLike, interleaved: bool = False) -> Floats:
    """The rotation in `jaxggml.rope_store`: each pair of a head turns as a complex number."""
    heads, turns = dequantize(x).copy(), dequantize(cos) + 1j * dequantize(sin)
    pairs = np.arange(turns.shape[-1])
    a, b = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, len(pairs) + pairs)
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
    v: Weights,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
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
    queries = dequantize(q)
    # Other caches are only read as `[sequence, first:end]`, so they may be computed on demand.
    caches: list[Any] = [dequantize(c) if isinstance(c, QuantizedArray) else c for c in (k, v)]
    if unbatched := queries.ndim == 3:
        queries, caches = queries[None], [cache[None] for cache in caches]
    (sequences, tokens, heads, _), capacity = queries.shape, caches[0].shape[1]
    whole = sequences, heads, tokens, capacity
    biases = None if bias is None else np.broadcast_to(bias, whole)
    shown = np.broadcast_to(True if mask is None else mask, whole)

    def per_sequence(numbers: ArrayLike | None, default: int) -> Any:
        return np.broadcast_to(default if numbers is None else numbers, sequences).tolist()

    q_lengths = per_sequence(query_seq_lengths, tokens)
    kv_lengths = per_sequence(key_value_seq_lengths, capacity)
    window = 2**50 if local_window_size is None else local_window_size
    before, after = np.broadcast_to(window, 2).tolist()
    after = 0 if is_causal else after

    results = []
    for b, offset in enumerate(per_sequence(q_offset, 0)):
        first = max(offset - before, 0)
        span = slice(first, max(first, min(kv_lengths[b], offset + tokens + after)))
        keys, values = (dequantize(cache[b, span]) for cache in caches)
        ahead = first + np.arange(len(keys)) - (offset + np.arange(tokens)[:, None])
        seen = (-before <= ahead) & (ahead <= after) & (np.arange(tokens)[:, None] < q_lengths[b])
        logits = _logits(queries[b], keys, scale, softcap)
        if biases is not None or max_bias:
            added = -abs(ahead) if biases is None else dequantize(biases[b, ..., span])
            logits += _slopes(max_bias, heads)[:, None, None] * added
        results.append(_mix(np.where(seen & shown[b, ..., span], logits, -np.inf), values, sinks))
    y, residual = results[0] if unbatched else map(np.stack, zip(*results, strict=True))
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
