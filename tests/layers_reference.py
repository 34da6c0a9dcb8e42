"""Norms, rotations and expert blocks in NumPy and float64."""

import numpy as np
import reference


def rms_norm(x, gain=1, eps=1e-6):
    x = np.asarray(x, np.float64)
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * np.asarray(gain, np.float64)


def rope(x, cos, sin, interleaved=False):
    """Heads `[B, T, H, D]`, with each pair turned as a complex number."""
    x, pairs = np.array(x, np.float64), np.arange(cos.shape[-1])
    a, b = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, len(pairs) + pairs)
    turns = np.asarray(cos, np.float64) + 1j * np.asarray(sin, np.float64)
    turned = (x[..., a] + 1j * x[..., b]) * turns[..., None, :]
    x[..., a], x[..., b] = turned.real, turned.imag
    return x


def softmax(x):
    powers = np.exp(np.asarray(x, np.float64) - np.max(x, -1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def route(logits, used):
    ids = np.argsort(-logits, -1)[:, :used]
    return softmax(np.take_along_axis(logits, ids, -1)), ids


def moe(x, weights, ids, values):
    """`values` holds the matrices by their keywords."""
    gate, up = (reference.routed(values[name], x[:, None], ids) for name in ("gate", "up"))
    outputs = reference.routed(values["down"], reference.glu("swiglu", gate, up), ids)
    y = (weights[..., None] * outputs).sum(1)
    if "shared_up" in values:
        hidden = reference.glu("swiglu", x @ values["shared_gate"].T, x @ values["shared_up"].T)
        y += hidden @ values["shared_down"].T
    return y
