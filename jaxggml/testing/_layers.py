"""References for products, norms and mixtures of experts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxggml.testing._weights import Floats, Weights, dequantize


def glu(
    kind: str,
    gate: ArrayLike,
    up: ArrayLike,
    alpha: float | None = None,
    limit: float | None = None,
) -> Floats:
    """The gated unit that `glu=kind` names, of the two products' results."""
    g, u = dequantize(gate), dequantize(up)
    alpha, limit = 1.702 if alpha is None else alpha, 7.0 if limit is None else limit

    def sigmoid(z: Floats) -> Any:
        return (1 + np.tanh(z / 2)) / 2

    low, clipped = np.minimum(g, limit), np.clip(u, -limit, limit)
    units: dict[str, Callable[[], Floats]] = {
        "reglu": lambda: np.maximum(g, 0) * u,
        "geglu": lambda: g / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) * u,
        "geglu_erf": lambda: g / 2 * (1 + np.vectorize(math.erf, "d")(g / math.sqrt(2))) * u,
        "geglu_quick": lambda: g * sigmoid(1.702 * g) * u,
        "swiglu": lambda: g * sigmoid(g) * u,
        "swiglu_oai": lambda: low * sigmoid(alpha * low) * (clipped + 1),
        "swiglu_clamp": lambda: low * sigmoid(low) * clipped,
    }
    if kind not in units:
        raise ValueError(f"unknown glu {kind!r}; known: {', '.join(units)}")
    return units[kind]()


_glu = glu  # A keyword hides its name below.


def mul_mat(
    w: Weights,
    x: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    gate: Weights | None = None,
    gate_bias: ArrayLike | None = None,
    glu: str = "swiglu",
    glu_alpha: float | None = None,
    glu_limit: float | None = None,
) -> Floats:
    """`jaxggml.mul_mat` in float64."""
    if gate is not None:
        gated, up = mul_mat(gate, x, bias=gate_bias), mul_mat(w, x, bias=bias)
        return _glu(glu, gated, up, glu_alpha, glu_limit)
    values, tokens = dequantize(w), dequantize(x)
    biases = _biases(bias, values)
    for axis, matrices in enumerate(values.shape[:-2]):
        sharers = tokens.shape[axis] // (matrices or 1)
        values, biases = values.repeat(sharers, axis), biases.repeat(sharers, axis)
    return tokens @ values.mT + (biases if values.ndim == 2 else biases[..., None, :])


def mul_mat_id(
    w: Weights,
    x: ArrayLike,
    ids: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    gate: Weights | None = None,
    gate_bias: ArrayLike | None = None,
    glu: str = "swiglu",
    glu_alpha: float | None = None,
    glu_limit: float | None = None,
) -> Floats:
    """`jaxggml.mul_mat_id` in float64."""
    if gate is not None:
        gated, up = mul_mat_id(gate, x, ids, bias=gate_bias), mul_mat_id(w, x, ids, bias=bias)
        return _glu(glu, gated, up, glu_alpha, glu_limit)
    values, rows, ids = dequantize(w), dequantize(x), np.asarray(ids)
    rows = rows[..., None, :] if rows.ndim == ids.ndim else rows
    rows, biases = np.broadcast_to(rows, (*ids.shape, rows.shape[-1])), _biases(bias, values)
    y = np.zeros((*ids.shape, values.shape[1]))
    for expert in set(ids.ravel().tolist()) & set(range(len(values))):
        y[ids == expert] = rows[ids == expert] @ values[expert].T + biases[expert]
    return y


def _biases(bias: ArrayLike | None, values: Floats) -> Floats:
    return np.broadcast_to(dequantize(0 if bias is None else bias), values.shape[:-1])


def moe(
    x: ArrayLike,
    weights: ArrayLike,
    ids: ArrayLike,
    *,
    down: Weights,
    gate: Weights | None = None,
    up: Weights | None = None,
    gate_up: Weights | None = None,
    gate_bias: ArrayLike | None = None,
    up_bias: ArrayLike | None = None,
    gate_up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    shared_gate: Weights | None = None,
    shared_up: Weights | None = None,
    shared_down: Weights | None = None,
    shared_weight: ArrayLike | None = None,
    activation: str | None = None,
    glu: str = "swiglu",
    glu_alpha: float | None = None,
    glu_limit: float | None = None,
) -> Floats:
    """`jaxggml.moe` in float64."""
    unit: dict[str, Any] = {"glu": glu, "glu_alpha": glu_alpha, "glu_limit": glu_limit}
    if gate_up is not None:
        gated, linear = np.split(mul_mat_id(gate_up, x, ids, bias=gate_up_bias), 2, -1)
        hidden = _glu(glu, gated, linear, glu_alpha, glu_limit)
    elif gate is not None and up is not None:
        hidden = mul_mat_id(up, x, ids, bias=up_bias, gate=gate, gate_bias=gate_bias, **unit)
    elif up is not None:
        hidden = _activated(activation, mul_mat_id(up, x, ids, bias=up_bias))
    else:
        raise ValueError("moe: pass either up or gate_up")
    experts = dequantize(down)
    present = np.isin(ids, np.arange(len(experts)))
    shares = np.where(present, dequantize(weights), 0)[..., None]
    y: Floats = (shares * mul_mat_id(experts, hidden, ids, bias=down_bias)).sum(-2)
    if shared_up is not None and shared_down is not None:
        hidden = mul_mat(shared_up, x, gate=shared_gate, **unit)
        hidden = _activated(activation, hidden) if shared_gate is None else hidden
        share = 1 if shared_weight is None else dequantize(shared_weight).reshape(*y.shape[:-1], 1)
        y += share * mul_mat(shared_down, hidden)
    return y


def _activated(activation: str | None, h: Floats) -> Floats:
    if activation == "relu2":
        return np.square(np.maximum(h, 0))
    # A GLU is named for its gate's activation.
    return _glu(
        "swiglu" if activation in (None, "silu") else f"{activation}".replace("lu", "glu"), h, 1
    )


def route(
    logits: ArrayLike,
    k: int,
    *,
    scoring: str = "softmax",
    normalize: bool = True,
    bias: ArrayLike | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    group_top: int = 2,
    scale: float = 1.0,
) -> tuple[Floats, NDArray[np.intp]]:
    """`jaxggml.route` in float64, as the models' own code does it."""
    z = dequantize(logits)
    if scoring == "sigmoid":
        scores = np.exp(-np.logaddexp(0, -z))
    elif scoring == "softmax":
        scores = np.exp(z - np.logaddexp.reduce(z, -1, keepdims=True))
    else:
        raise ValueError(f"route: unknown scoring {scoring!r}; known: softmax, sigmoid")
    merits = scores + dequantize(0 if bias is None else bias)
    if top_groups is not None:
        runs = merits.reshape(*z.shape[:-1], groups, z.shape[-1] // groups)
        worth = np.sort(runs)[..., -group_top:].sum(-1)
        places = np.argsort(np.argsort(-worth, kind="stable"))
        merits = np.where(places[..., None] < top_groups, runs, -np.inf).reshape(z.shape)
    ids = np.argsort(-merits, kind="stable")[..., :k]
    chosen = np.take_along_axis(scores, ids, -1)
    return scale * chosen / (chosen.sum(-1, keepdims=True) if normalize else 1), ids


def rms_norm(x: ArrayLike, gain: ArrayLike | None = None, eps: float = 1e-6) -> Floats:
    """`jaxggml.rms_norm` in float64."""
    rows, gains = dequantize(x), dequantize(1 if gain is None else gain)
    y: Floats = rows / np.sqrt(np.mean(rows * rows, -1, keepdims=True) + eps) * gains
    return y
