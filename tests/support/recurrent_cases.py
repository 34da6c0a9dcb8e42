"""Random operands for `ssm_conv` and `gated_delta_net`, in every layout of tokens."""

import numpy as np
from cases import normal

# The tokens' axes, the number of states, and the keywords. The lengths straddle the chunks of every
# kernel, and the count from which CUDA uses chunks at all.
LAYOUTS = {
    "one token": ((3, 1), 3, {}),
    "two tokens": ((2, 2), 2, {}),
    "a prompt": ((2, 150), 2, {}),
    "lengths": ((6, 70), 6, {"lengths": np.array([70, 0, 1, 64, -3, 2**40])}),
    "one length": ((2, 40), 2, {"lengths": 17}),
    "slots": ((4, 3), 6, {"slots": np.array([5, -1, 0, 6])}),
    "ragged": ((240,), 7, {"query_starts": np.array([0, 1, 3, 3, 132, 147, 163, 240])}),
    "ragged with padding and slots": (
        (110,),
        4,
        {"query_starts": np.array([2, 67, 67, 68, 70, 100]), "slots": np.array([3, 3, 0, -1, 9])},
    ),
}


def conv_operands(tokens, states, channels=40, taps=4, dtype=np.float32):
    x, state = normal((*tokens, channels), 1, dtype), normal((states, taps - 1, channels), 3, dtype)
    return x, normal((channels, taps), 2), state


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def delta_operands(tokens, states, heads=(2, 4), columns=(32, 48), dtype=np.float32):
    """As in trained models, keys are alike, and some heads forget far sooner than others."""
    keys, values = (*tokens, heads[0], columns[0]), (*tokens, heads[1], columns[1])
    q, k = (unit(normal(keys, seed) + normal(keys[-2:], 9)).astype(dtype) for seed in (1, 2))
    g = -np.exp(normal(values[:-1], 4) + np.linspace(-6, 0, heads[1], dtype=np.float32))
    beta = 1 / (1 + np.exp(-2 * normal(values[:-1], 5)))
    return q, k, normal(values, 3, dtype), g, beta, normal((states, heads[1], *columns), 6)


def is_padding(tokens, keywords):
    if "query_starts" in keywords:
        first, *_, end = keywords["query_starts"]
        return (np.arange(*tokens) < first) | (np.arange(*tokens) >= end)
    lengths = np.broadcast_to(keywords.get("lengths", tokens[1]), tokens[0])
    return np.arange(tokens[1]) >= lengths[:, None]


def with_nan_in_padding(x, tokens, keywords):
    spoilt = x.copy()
    spoilt[is_padding(tokens, keywords)] = np.nan
    return spoilt
