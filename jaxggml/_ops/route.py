"""`route`: chooses each token's experts, and weighs them."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxggml._ops import operands
from jaxggml._ops.operands import DType
from jaxggml._ops.primitive import Kernels, Operation, map_batch, merge_batch
from jaxggml._sharding import rules, sharded

Routes = tuple[jax.Array, jax.Array]

_SCORINGS = ("softmax", "sigmoid")
_MOST_NATIVE_EXPERTS = 4096  # Their keys fit the shared memory that every kernel may have.
_LOWEST_KEY = -(2**31)


@dataclasses.dataclass(frozen=True)
class Rule:
    """The static keywords of `route`."""

    used: int
    sigmoid: bool
    normalize: bool
    groups: int
    top_groups: int
    group_top: int
    scale: float
    dtype: DType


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
        normalize: Whether the chosen scores are divided by their sum. For "softmax", that moves
            the softmax from before the selection to after it.
        bias: `[E]`, added to the scores for the selection, but not for the weights.
        groups: Cuts the experts into this many runs of equal size.
        top_groups: How many of the best groups the experts may come from.
        group_top: A group counts as the sum of its best 1 or 2 biased scores.
        scale: Multiplies the weights, last.
        preferred_element_type: The weights' type; by default that of `logits`.

    Returns:
        `(weights, ids)`, each `[*T, k]`. Ids are int32 and best first; the lower id wins a tie.
    """
    logits = operands.as_floats("route", "logits", logits)
    if logits.ndim == 0:
        raise ValueError("route: logits must be [*tokens, experts], got a scalar")
    if scoring not in _SCORINGS:
        raise ValueError(f"route: unknown scoring {scoring!r}; known: {', '.join(_SCORINGS)}")
    if bias is not None:
        bias = operands.as_floats("route", "bias", bias)
        if bias.shape != logits.shape[-1:]:
            raise ValueError(f"route: bias must have shape {logits.shape[-1:]}, got {bias.shape}")
    if top_groups is None and groups != 1:
        raise ValueError("route: groups needs top_groups")
    rule = Rule(
        used=_count("k", k),
        sigmoid=scoring == "sigmoid",
        normalize=bool(normalize),
        groups=_count("groups", groups),
        top_groups=_count("top_groups", 1 if top_groups is None else top_groups),
        group_top=_count("group_top", group_top),
        scale=float(scale),
        dtype=operands.result_dtype("route", logits, preferred_element_type),
    )
    _check_counts(rule, logits.shape[-1])
    routes: Routes = _route(logits, bias, rule)
    return routes


def _count(name: str, value: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"route: {name} must be a static integer, got {value!r}") from None
    if count < 1:
        raise ValueError(f"route: {name} must be at least 1, got {count}")
    return count


def _check_counts(rule: Rule, experts: int) -> None:
    size, rest = divmod(experts, rule.groups)
    if rest:
        raise ValueError(f"route: {experts} experts do not make {rule.groups} equal groups")
    if rule.top_groups > rule.groups:
        raise ValueError(f"route: top_groups is {rule.top_groups}, but groups is {rule.groups}")
    if rule.group_top > 2:
        raise ValueError(f"route: group_top must be 1 or 2, got {rule.group_top}")
    if rule.used > (eligible := rule.top_groups * size):
        raise ValueError(f"route: k is {rule.used}, but only {eligible} experts can be chosen")


@functools.partial(jax.jit, static_argnums=2, inline=True)
@sharded(rules.route)
def _route(logits: jax.Array, bias: jax.Array | None, rule: Rule) -> Routes:
    *tokens, experts = logits.shape
    flat, bias = operands.for_kernels((logits.reshape(math.prod(tokens), experts), bias))
    narrowed = dataclasses.replace(rule, dtype=operands.kernel_dtype(rule.dtype))
    weights, ids = route_p(flat, bias, rule=narrowed)
    return weights.reshape(*tokens, rule.used).astype(rule.dtype), ids.reshape(*tokens, rule.used)


def _result(
    logits: jax.Array, bias: jax.Array | None, rule: Rule
) -> tuple[jax.ShapeDtypeStruct, ...]:
    shape = logits.shape[0], rule.used
    return jax.ShapeDtypeStruct(shape, rule.dtype), jax.ShapeDtypeStruct(shape, jnp.int32)


def _keys(values: jax.Array) -> jax.Array:
    """Integers in the order of the floats. Both zeros tie, and a NaN is best, so that it shows."""
    magnitude = lax.bitcast_convert_type(values, jnp.int32) & operands.MAX_INDEX
    keys = jnp.where(jnp.signbit(values), -magnitude, magnitude)
    return jnp.where(jnp.isnan(values), operands.MAX_INDEX, keys)


def _in_best_groups(merits: jax.Array, rule: Rule) -> jax.Array:
    size = merits.shape[1] // rule.groups
    grouped = merits.reshape(merits.shape[0], rule.groups, size)
    best = lax.top_k(_keys(grouped), min(rule.group_top, size))[1]
    chosen = lax.top_k(_keys(jnp.take_along_axis(grouped, best, 2).sum(2)), rule.top_groups)[1]
    return (chosen[..., None] == jnp.arange(rule.groups)).any(1).repeat(size, 1)


def scores_of(logits: jax.Array, rule: Rule) -> jax.Array:
    return jax.nn.sigmoid(logits) if rule.sigmoid else jax.nn.softmax(logits)


def _plain(logits: jax.Array, bias: jax.Array | None, rule: Rule) -> Routes:
    logits = logits.astype(jnp.float32)
    scores = scores_of(logits, rule)
    merits = scores if bias is None else scores + bias
    # Logits still differ where their scores have rounded to 0 or 1.
    keys = _keys(logits if bias is None else merits)
    if rule.top_groups < rule.groups:
        keys = jnp.where(_in_best_groups(merits, rule), keys, _LOWEST_KEY)
    ids = lax.top_k(keys, rule.used)[1]
    return weights_of(logits, scores, ids, rule), ids


def weights_of(logits: jax.Array, scores: jax.Array, ids: jax.Array, rule: Rule) -> jax.Array:
    weights = jnp.take_along_axis(scores, ids, 1)
    if rule.normalize and rule.sigmoid:
        weights /= weights.sum(1, keepdims=True) + 1e-20
    elif rule.normalize:
        weights = jax.nn.softmax(jnp.take_along_axis(logits, ids, 1))
    return (rule.scale * weights).astype(rule.dtype)


def _native(kernels: Kernels, logits: jax.Array, bias: jax.Array | None, rule: Rule) -> Routes:
    if logits.shape[1] > _MOST_NATIVE_EXPERTS:
        return _plain(logits, bias, rule)
    weights, ids = kernels.call(
        "route",
        _result(logits, bias, rule),
        *jax.tree.leaves((logits, bias)),
        sigmoid=rule.sigmoid,
        normalize=rule.normalize,
        groups=rule.groups,
        top_groups=rule.top_groups,
        group_top=rule.group_top,
        scale=rule.scale,
    )
    return weights, ids


def _batch(size: int, batched: Any, logits: jax.Array, bias: jax.Array | None, rule: Rule) -> Any:
    one = functools.partial(route_p, rule=rule)
    if batched[1]:
        return map_batch(one, batched, (logits, bias))
    return tuple(r.reshape(*logits.shape[:2], rule.used) for r in one(merge_batch(logits), bias))


# Takes logits `[T, E]` and perhaps a bias `[E]`, and gives weights and ids `[T, k]`.
route_p: Operation[Routes] = Operation(
    "route", result=_result, plain=_plain, native=_native, batch=_batch
)
