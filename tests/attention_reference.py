"""Attention in NumPy and float64, with the keywords of `flash_attn` and none of its code."""

import math

import numpy as np


def slopes(max_bias, heads):
    power = 2 ** math.floor(math.log2(heads))
    first, second = 2 ** (-max_bias / power), 2 ** (-max_bias / 2 / power)
    return np.array(
        [first ** (h + 1) if h < power else second ** (2 * (h - power) + 1) for h in range(heads)]
    )


def attention(q, k, v, bias=None, mask=None, **keywords):
    """The result `[B, T, H, Dv]` and the residual `[B, T, H]`, for finite keys and values.

    `k` and `v` are only sliced as `[sequence, first:end]`, so they may be computed on demand.
    """
    sequences, tokens, heads, _ = q.shape
    whole = sequences, heads, tokens, k.shape[1]
    bias = None if bias is None else np.broadcast_to(bias, whole)
    mask = np.broadcast_to(True if mask is None else mask, whole)
    offsets, q_lengths, kv_lengths = (
        np.broadcast_to(keywords.pop(name, default), sequences).tolist()
        for name, default in [
            ("q_offset", 0),
            ("query_seq_lengths", tokens),
            ("key_value_seq_lengths", k.shape[1]),
        ]
    )
    before, after = np.broadcast_to(keywords.pop("local_window_size", 2**50), 2).tolist()
    after = 0 if keywords.pop("is_causal", False) else after

    results = []
    for b, offset in enumerate(offsets):
        first = max(offset - before, 0)
        span = slice(first, max(first, min(kv_lengths[b], offset + tokens + after)))
        keys, values = (np.asarray(cache[b, span], np.float64) for cache in (k, v))
        ahead = first + np.arange(len(keys)) - (offset + np.arange(tokens)[:, None])
        seen = (-before <= ahead) & (ahead <= after) & (np.arange(tokens)[:, None] < q_lengths[b])
        own_bias = None if bias is None else bias[b, ..., span].astype(np.float64)
        seen = seen & mask[b, ..., span]
        results.append(_sequence(q[b], keys, values, own_bias, seen, ahead, **keywords))
    return tuple(map(np.stack, zip(*results, strict=True)))


def _sequence(q, k, v, bias, seen, ahead, scale=None, softcap=None, max_bias=0, sinks=None):
    (tokens, heads, columns), (positions, kv_heads, _) = q.shape, k.shape
    rows = heads // kv_heads * tokens
    grouped = np.asarray(q, np.float64).swapaxes(0, 1).reshape(kv_heads, rows, columns)
    logits = (grouped @ k.transpose(1, 2, 0)).reshape(heads, tokens, positions)
    logits *= columns**-0.5 if scale is None else scale
    if softcap:
        logits = softcap * np.tanh(logits / softcap)
    if max_bias:
        logits += slopes(max_bias, heads)[:, None, None] * (-abs(ahead) if bias is None else bias)
    elif bias is not None:
        logits += bias

    sink = np.broadcast_to(-np.inf if sinks is None else np.float64(sinks), heads)[:, None, None]
    logits = np.where(seen, logits, -np.inf)
    peak = np.maximum(logits.max(-1, keepdims=True, initial=-np.inf), sink)
    base = np.where(peak == -np.inf, 0, peak)
    weights = np.exp(logits - base)
    total = np.where(peak == -np.inf, 1, weights.sum(-1, keepdims=True) + np.exp(sink - base))
    out = (weights / total).reshape(kv_heads, rows, positions) @ v.swapaxes(0, 1)
    return out.reshape(heads, tokens, -1).swapaxes(0, 1), (peak + np.log(total))[..., 0].T
