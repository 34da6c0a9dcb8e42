"""`route`: chooses each token's experts, and weighs them."""

from __future__ import annotations

import operator

from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks
from jaxggml._ops.route.operation import Route, Routes

_SCORINGS = ("softmax", "sigmoid")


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
    preferred_element_type: DTypeLike | None = None,
) -> Routes:
    """Each token's k best experts and their weights; by default, a softmax over the chosen.

    Args:
        logits: The router's output, `[*T, E]`.
        k: How many experts each token gets.
        scoring: How logits become scores: "softmax" over all experts, or "sigmoid".
        normalize: Whether the chosen scores are divided by their sum. With False and "softmax",
            the weights are probabilities over all experts, and sum to less than 1.
        bias: `[E]`, added to the scores for the selection, but not for the weights.
        groups: Cuts the experts into this many runs of equal size.
        top_groups: How many of the best groups the experts may come from.
        group_top: A group counts as the sum of its best 1 or 2 biased scores.
        scale: Multiplies the weights, last.
        preferred_element_type: The weights' type; by default that of `logits`.

    Returns:
        `(weights, ids)`, each `[*T, k]`. Ids are int32 and best first; the lower id wins a tie.
    """
    logits = checks.as_floats("route", "logits", logits)
    if logits.ndim == 0:
        raise ValueError("route: logits must be [*tokens, experts], got a scalar")
    if scoring not in _SCORINGS:
        raise ValueError(f"route: unknown scoring {scoring!r}; known: {', '.join(_SCORINGS)}")
    if bias is not None:
        bias = checks.as_floats("route", "bias", bias)
        if bias.shape != logits.shape[-1:]:
            raise ValueError(f"route: bias must have shape {logits.shape[-1:]}, got {bias.shape}")
    if top_groups is None and groups != 1:
        raise ValueError("route: groups needs top_groups")
    call = Route(
        logits=logits,
        bias=bias,
        used=_count("k", k),
        sigmoid=scoring == "sigmoid",
        normalize=bool(normalize),
        groups=_count("groups", groups),
        top_groups=_count("top_groups", 1 if top_groups is None else top_groups),
        group_top=_count("group_top", group_top),
        scale=float(scale),
        dtype=checks.result_dtype("route", logits, preferred_element_type),
    )
    _check_counts(call, logits.shape[-1])
    return call()


def _count(name: str, value: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"route: {name} must be a static integer, got {value!r}") from None
    if count < 1:
        raise ValueError(f"route: {name} must be at least 1, got {count}")
    return count


def _check_counts(call: Route, experts: int) -> None:
    size, rest = divmod(experts, call.groups)
    if rest:
        raise ValueError(f"route: {experts} experts do not make {call.groups} equal groups")
    if call.top_groups > call.groups:
        raise ValueError(f"route: top_groups is {call.top_groups}, but groups is {call.groups}")
    if call.group_top > 2:
        raise ValueError(f"route: group_top must be 1 or 2, got {call.group_top}")
    if call.used > (eligible := call.top_groups * size):
        raise ValueError(f"route: k is {call.used}, but only {eligible} experts can be chosen")
