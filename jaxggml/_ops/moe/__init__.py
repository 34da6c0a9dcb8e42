"""`moe`: a whole block of experts."""

from __future__ import annotations

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks
from jaxggml._core.checks import PrecisionLike, Weights
from jaxggml._core.eager import checked_once
from jaxggml._core.stack import Stack
from jaxggml._ops.moe.operation import Moe
from jaxggml._ops.products.base import STATIC_KEYWORDS, as_glu, as_stacks
from jaxggml._ops.products.glu import Glu

_OP = "moe"
_ACTIVATIONS = {
    "silu": "swiglu",
    "relu": "reglu",
    "relu2": "reglu",
    "gelu": "geglu",
    "gelu_erf": "geglu_erf",
    "gelu_quick": "geglu_quick",
}


@checked_once(*STATIC_KEYWORDS, "activation")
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
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """The sum over each token's experts of `weight * (down·glu(gate·x, up·x) + down_bias)`.

    Each matrix may have its own format. The remaining keywords are those of `mul_mat`.

    Args:
        x: Activations `[*T, D]`.
        weights: `[*T, k]`, as `route` gives them.
        ids: `[*T, k]`. One outside `[0, E)` adds nothing.
        down: `[E, D, F]`, with `down_bias` `[E, D]`.
        gate: `[E, F, D]`, with `gate_bias` `[E, F]`.
        up: Likewise. Without a gate, an expert is `down·activation(up·x)`.
        gate_up: `[E, 2F, D]` in place of those two, the gate's rows first, with `gate_up_bias`.
        shared_up: `[S, D]`. With `shared_down` `[D, S]`, and `shared_gate` if the other experts
            have a gate, it makes an expert that every token takes.
        shared_weight: `[*T]` or `[*T, 1]`, that expert's weight; by default 1.
        activation: Without a gate: "silu" (the default), "relu", "relu2", "gelu", "gelu_erf" or
            "gelu_quick".

    Returns:
        `[*T, D]`.
    """
    x, weights = checks.as_floats(_OP, "x", x), checks.as_floats(_OP, "weights", weights)
    ids = checks.as_ids(_OP, ids)
    if 0 in (x.ndim, ids.ndim) or weights.shape != ids.shape or x.shape[:-1] != ids.shape[:-1]:
        raise ValueError(
            f"{_OP}: x, weights and ids must be [*T, D], [*T, k] and [*T, k], got {x.shape}, "
            f"{weights.shape} and {ids.shape}"
        )

    if gate_up is None and gate_up_bias is None and up is not None:
        first, checked_gate = as_stacks(_OP, up, up_bias, gate, gate_bias, name="up")
    elif gate_up is not None and all(v is None for v in (gate, up, gate_bias, up_bias)):
        first, checked_gate = as_stacks(_OP, gate_up, gate_up_bias, name="gate_up")
    else:
        raise ValueError(
            f"{_OP}: pass either up, with or without a gate, or gate_up, each with its own bias"
        )
    gated = gate is not None or gate_up is not None
    unit = as_glu(_OP, True, glu, glu_alpha, glu_limit)
    second, _ = as_stacks(_OP, down, down_bias, name="down")
    _check_widths(first, second, x.shape[-1], "up" if gate_up is None else "gate_up")
    call = Moe(
        x=x,
        weights=weights,
        ids=ids,
        up=first if gate_up is None else None,
        gate=checked_gate,
        gate_up=None if gate_up is None else first,
        down=second,
        glu=_as_unit(gated, unit, activation),
        squared=activation == "relu2",
        exact=checks.is_exact(_OP, precision),
        dtype=checks.result_dtype(_OP, x, preferred_element_type),
    )

    if all(w is None for w in (shared_gate, shared_up, shared_down, shared_weight)):
        return call()
    if shared_up is None or shared_down is None or (shared_gate is not None) != gated:
        needed = (
            "shared_gate, shared_up and" if gated else "no gate, as the others, but shared_up and"
        )
        raise ValueError(f"{_OP}: a shared expert needs {needed} shared_down")
    first, checked_gate = as_stacks(_OP, shared_up, gate=shared_gate, name="shared_up")
    second, _ = as_stacks(_OP, shared_down, name="shared_down")
    _check_widths(first, second, x.shape[-1], "shared_up")
    return call.replace(
        shared_up=first,
        shared_gate=checked_gate,
        shared_down=second,
        shared_weight=None if shared_weight is None else _per_token(shared_weight, x.shape[:-1]),
    )()


def _as_unit(gated: bool, glu: Glu, activation: str | None) -> Glu:
    """The GLU or, without a gate, the one whose gate has this activation."""
    if gated and activation is not None:
        raise ValueError(f"{_OP}: activation is for experts without a gate; these take glu")
    if gated:
        return glu
    if glu != Glu():
        raise ValueError(f"{_OP}: glu {glu.kind!r} needs a gate; without one, pass activation")
    if (kind := _ACTIVATIONS.get("silu" if activation is None else activation)) is None:
        known = ", ".join(_ACTIVATIONS)
        raise ValueError(f"{_OP}: unknown activation {activation!r}; known: {known}")
    return Glu.parse(_OP, kind)


def _per_token(weight: ArrayLike, tokens: tuple[int, ...]) -> jax.Array:
    array = checks.as_floats(_OP, "shared_weight", weight)
    if array.shape not in (tokens, (*tokens, 1)):
        raise ValueError(f"{_OP}: shared_weight must have shape {tokens}, got {array.shape}")
    return array.reshape(tokens)


def _check_widths(first: Stack, down: Stack, width: int, name: str) -> None:
    """`name` is that of the `first` matrices."""
    prefix, layout, rank = ("shared_", "[D, S]", 2) if name == "shared_up" else ("", "[E, D, F]", 3)
    if len(down.shape) != rank or down.shape[-2] != width:
        raise ValueError(f"{_OP}: {prefix}down must be {layout} with D = {width}, got {down.shape}")
    expected = (*down.shape[:-2], (2 if name == "gate_up" else 1) * down.shape[-1], width)
    if first.shape != expected:
        raise ValueError(
            f"{_OP}: for {prefix}down of shape {down.shape}, {name} must have shape {expected}, "
            f"got {first.shape}"
        )
