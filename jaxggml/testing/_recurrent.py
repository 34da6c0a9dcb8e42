"""References for the layers that carry a state from token to token."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxggml.testing._weights import Floats, dequantize


def ssm_conv(
    x: ArrayLike,
    weight: ArrayLike,
    state: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    query_starts: ArrayLike | None = None,
    slots: ArrayLike | None = None,
) -> tuple[Floats, Floats]:
    """`jaxggml.ssm_conv` in float64."""
    rows, taps, biases = (
        dequantize(x),
        dequantize(weight).T,
        dequantize(0 if bias is None else bias),
    )

    def step(history: Floats, token: Any) -> tuple[Floats, Floats]:
        window = np.concatenate([history, rows[token][None]])
        return window[1:], (taps * window).sum(0) + biases

    return _token_by_token(step, rows.shape, state, lengths, query_starts, slots)


def gated_delta_net(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    state: ArrayLike,
    *,
    scale: float | None = None,
    lengths: ArrayLike | None = None,
    tiled_heads: bool = False,
    query_starts: ArrayLike | None = None,
    slots: ArrayLike | None = None,
) -> tuple[Floats, Floats]:
    """`jaxggml.gated_delta_net` in float64."""
    queries, keys, values, logs, strengths = map(dequantize, (q, k, v, g, beta))
    heads, (key_heads, columns) = np.arange(values.shape[-2]), keys.shape[-2:]
    used = heads % key_heads if tiled_heads else heads * key_heads // len(heads)
    factor = columns**-0.5 if scale is None else scale

    def step(memory: Floats, token: Any) -> tuple[Floats, Floats]:
        key, query = keys[token][used, None], queries[token][used, None]
        memory = np.exp(logs[token])[:, None, None] * memory
        error = values[token][:, None] - key @ memory
        memory += key.mT * (strengths[token][:, None, None] * error)
        return memory, factor * (query @ memory)[:, 0]

    return _token_by_token(step, values.shape, state, lengths, query_starts, slots)


def _token_by_token(
    step: Callable[[Floats, Any], tuple[Floats, Floats]],
    shape: tuple[int, ...],
    state: ArrayLike,
    lengths: ArrayLike | None,
    query_starts: ArrayLike | None,
    slots: ArrayLike | None,
) -> tuple[Floats, Floats]:
    """`step(state, index)` gives the next state, and the result of the token with that index."""
    sequences: list[Any]
    if query_starts is None:
        counts = np.broadcast_to(shape[1] if lengths is None else lengths, shape[0])
        sequences = [[(b, t) for t in range(min(n, shape[1]))] for b, n in enumerate(counts)]
    else:
        sequences = [range(*ends) for ends in itertools.pairwise(np.asarray(query_starts))]
    results, states = np.zeros(shape), dequantize(state).copy()
    for slot, tokens in zip(
        range(len(states)) if slots is None else np.asarray(slots), sequences, strict=True
    ):
        exists = 0 <= slot < len(states)
        own = states[slot] if exists else np.zeros(states.shape[1:])
        for token in tokens:
            own, results[token] = step(own, token)
        if exists:
            states[slot] = own
    return results, states
