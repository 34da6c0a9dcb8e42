"""`moe`: a whole block of gated experts."""

from __future__ import annotations

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks
from jaxggml._core.checks import PrecisionLike, Weights
from jaxggml._core.eager import checked_once
from jaxggml._core.stack import Stack
from jaxggml._ops.moe.operation import Moe
from jaxggml._ops.products.base import STATIC_KEYWORDS, as_glu, as_stacks

_OP = "moe"


@checked_once(*STATIC_KEYWORDS)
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
        up: Likewise.
        gate_up: `[E, 2F, D]` in place of those two, the gate's rows first, with `gate_up_bias`.
        shared_gate: `[S, D]`. With `shared_up` `[S, D]` and `shared_down` `[D, S]`, it makes an
            expert that every token takes, with a weight of 1.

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

    if gate_up is None and gate_up_bias is None and gate is not None and up is not None:
        first, checked_gate = as_stacks(_OP, up, up_bias, gate, gate_bias, name="up")
    elif gate_up is not None and all(v is None for v in (gate, up, gate_bias, up_bias)):
        first, checked_gate = as_stacks(_OP, gate_up, gate_up_bias, name="gate_up")
    else:
        raise ValueError(f"{_OP}: pass either gate and up, or gate_up, each with its own bias")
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
        glu=as_glu(_OP, True, glu, glu_alpha, glu_limit),
        exact=checks.is_exact(_OP, precision),
        dtype=checks.result_dtype(_OP, x, preferred_element_type),
    )

    if shared_gate is not None and shared_up is not None and shared_down is not None:
        first, checked_gate = as_stacks(_OP, shared_up, gate=shared_gate, name="shared_up")
        second, _ = as_stacks(_OP, shared_down, name="shared_down")
        _check_widths(first, second, x.shape[-1], "shared_up")
        call = call.replace(shared_up=first, shared_gate=checked_gate, shared_down=second)
    elif any(w is not None for w in (shared_gate, shared_up, shared_down)):
        raise ValueError(f"{_OP}: a shared expert needs shared_gate, shared_up and shared_down")
    return call()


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
