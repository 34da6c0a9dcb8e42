"""For each operation, which axes of its operands and results correspond.

A rule takes the function that computes the operation on one device, then that function's arguments.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxggml._sharding import labels
from jaxggml._sharding.labels import broadcast, each, numbered
from jaxggml._sharding.layout import Axes, Label, Layout, Split

if TYPE_CHECKING:
    from jaxggml._ops.attention import Rule
    from jaxggml._ops.operands import DType
    from jaxggml._ops.product import Fused, Options
    from jaxggml._qtype import QType

Compute = Callable[..., Any]

_FLOAT32 = jnp.dtype(jnp.float32)


def _alone(compute: Compute, *static: Any, **keywords: Any) -> Compute:
    """For operations whose devices need nothing of each other."""
    return lambda split, *operands: compute(*operands, *static, **keywords)


def _finished(split: Split, multiply: Compute, fused: Fused, options: Options) -> Any:
    """`multiply(fused, options)`, summed over the devices. A GLU has to wait for whole sums."""
    if not split.axes("K"):
        return split.sum(multiply(fused, options), "experts")

    def sums(w: Any, bias: jax.Array | None) -> jax.Array:
        part = dataclasses.replace(
            fused, w=w, bias=split.once(bias, "K"), gate=None, gate_bias=None
        )
        wide = dataclasses.replace(options, dtype=_FLOAT32)
        return split.sum(multiply(part, wide), "experts", "K")

    y = sums(fused.w, fused.bias)
    if fused.gate is not None:
        y = options.glu(sums(fused.gate, fused.gate_bias), y)
    return y.astype(options.dtype)


def mul_mat(compute: Compute, fused: Fused, x: jax.Array, options: Options) -> Layout:
    return fp8_matmul(lambda f, x, _, o: compute(f, x, o), fused, x, None, options)


def fp8_matmul(
    compute: Compute, fused: Fused, x: jax.Array, scale: jax.Array | None, options: Options
) -> Layout:
    def local(split: Split, fused: Fused, x: jax.Array, scale: jax.Array | None) -> Any:
        return _finished(split, lambda f, o: compute(f, x, scale, o), fused, options)

    tokens = numbered("batch axis", x.ndim - 1)
    batch = labels.unless_one(fused.w.shape[:-2], tokens[: fused.w.ndim - 2])
    operands = (
        labels.fused("w", fused, (*batch, "N", "K")),
        each("x", x, (*tokens, "K")),
        broadcast("x_scale", scale, (*tokens, None)),
    )
    return Layout(operands, Axes((*tokens, "N")), local)


def mul_mat_id(
    compute: Compute, fused: Fused, x: jax.Array, ids: jax.Array, options: Options
) -> Layout:
    def local(split: Split, fused: Fused, x: jax.Array, ids: jax.Array) -> Any:
        ids = split.own_ids(ids, "experts", fused.w.shape[0])
        return _finished(split, lambda f, o: compute(f, x, ids, o), fused, options)

    jobs = numbered("token axis", ids.ndim)
    inputs = *jobs[:-1], *labels.unless_one(x.shape[ids.ndim - 1 : -1], jobs[-1:])
    operands = (
        labels.fused("w", fused, ("experts", "N", "K")),
        each("x", x, (*inputs, "K")),
        each("ids", ids, jobs),
    )
    return Layout(operands, Axes((*jobs, "N")), local)


def moe(
    compute: Compute,
    x: jax.Array,
    weights: jax.Array,
    ids: jax.Array,
    routed: Any,
    shared: Any,
    options: Options,
) -> Layout:
    def local(split: Split, x: Any, weights: Any, ids: Any, routed: Any, shared: Any) -> Any:
        ids = split.own_ids(ids, "experts", routed.down.w.shape[0])
        down = dataclasses.replace(routed.down, bias=split.once(routed.down.bias, "F"))
        wide = dataclasses.replace(options, dtype=_FLOAT32)
        # If both kinds of expert are split over the same axes, one sum serves both.
        together = set(split.axes("experts", "F")) == set(split.axes("S"))
        y = compute(x, weights, ids, routed._replace(down=down), shared if together else None, wide)
        y = split.sum(y, "experts", "F")
        if shared is not None and not together:
            flat = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
            y += split.sum(shared.as_shared(flat, options), "S").reshape(y.shape)
        return y.astype(options.dtype)

    def mlp(prefix: str, block: Any, experts: Sequence[Label], hidden: Label) -> Any:
        up = "gate_up" if block.hidden.gate is None else "up"
        return block._replace(
            hidden=labels.fused(prefix + up, block.hidden, (*experts, hidden, None)),
            down=labels.fused(prefix + "down", block.down, (*experts, None, hidden)),
        )

    tokens = *numbered("token axis", x.ndim - 1), None
    operands = (
        each("x", x, tokens),
        each("weights", weights, tokens),
        each("ids", ids, tokens),
        # Cutting merged rows would part each gate from its own row of up.
        mlp("", routed, ["experts"], None if options.merged else "F"),
        None if shared is None else mlp("shared_", shared, [], "S"),
    )
    return Layout(operands, Axes(tokens), local, rivals=({"S", "experts"}, {"S", "F"}))


def matmul(compute: Compute, x: jax.Array, w: Any, exact: bool) -> Layout:
    """`x @ w`, whose sum crosses the blocks."""

    def local(split: Split, x: jax.Array, w: Any) -> Any:
        return split.sum(compute(x.astype(_FLOAT32), w, exact), "N").astype(x.dtype)

    batch = numbered("batch axis", max(x.ndim, w.ndim) - 2)
    operands = (
        each("x", x, (*labels.unless_one(x.shape[:-2], batch), "M", "N")),
        each("w", w, (*labels.unless_one(w.shape[:-2], batch), "N", "K")),
    )
    return Layout(operands, Axes((*batch, "M", "K")), local)


def ragged_dot(
    compute: Compute, x: jax.Array, w: Any, ids: jax.Array, exact: bool, dtype: DType
) -> Layout:
    """Where the sum crosses the blocks. Otherwise it is `mul_mat_id`."""

    def local(split: Split, x: jax.Array, w: Any, ids: jax.Array) -> Any:
        y = compute(x, w, split.own_ids(ids, "groups", len(w)), exact, _FLOAT32)
        return split.sum(y, "groups", "K").astype(dtype)

    operands = (
        each("lhs", x, ("M", "K")),
        each("rhs", w, ("groups", "K", "N")),
        each("group_sizes", ids, ("M", None)),
    )
    return Layout(operands, Axes(("M", "N")), local)


def dequantize(compute: Compute, w: Any, dtype: DType) -> Layout:
    axes = (*numbered("axis", w.ndim - 1), "K")[: w.ndim]
    return Layout((each("w", w, axes),), Axes(axes), _alone(compute, dtype))


def quantize(
    compute: Compute,
    x: jax.Array,
    scale: jax.Array | None,
    importance: jax.Array | None,
    qtype: QType,
) -> Layout:
    axes = *numbered("axis", x.ndim - 1), "K"
    values = labels.blocks("x", x, scale, qtype, x.shape, axes)
    operands = *values, broadcast("importance", importance, axes)
    return Layout(operands, Axes(axes), _alone(compute, qtype))


def get_rows(compute: Compute, w: Any, ids: jax.Array, axis: int, dtype: DType) -> Layout:
    def local(split: Split, w: Any, ids: jax.Array) -> Any:
        own = split.own_ids(ids, axes[axis], w.shape[axis])
        return split.sum(compute(w, own, axis, dtype), axes[axis])

    axes, chosen = (*numbered("axis", w.ndim - 1), "K"), numbered("id axis", ids.ndim)
    result = Axes((*axes[:axis], *chosen, *axes[axis + 1 :]))
    return Layout((each("w", w, axes), each("ids", ids, chosen)), result, local)


def set_rows(compute: Compute, w: Any, ids: jax.Array, rows: jax.Array, axis: int) -> Layout:
    def local(split: Split, w: Any, ids: jax.Array, rows: jax.Array) -> Any:
        return compute(w, split.own_ids(ids, axes[axis], w.shape[axis]), rows, axis)

    axes = *numbered("axis", w.ndim - 1), "K"
    table = each("w", w, axes)
    operands = (
        table,
        each("ids", ids, (*axes[: ids.ndim - 1], None)),
        each("rows", rows, (*axes[:axis], None, *axes[axis + 1 :])),
    )
    return Layout(operands, table, local)


def rms_norm(compute: Compute, x: jax.Array, gain: jax.Array | None, *static: Any) -> Layout:
    axes = *numbered("axis", x.ndim - 1), None
    operands = each("x", x, axes), each("gain", gain, [None])
    return Layout(operands, Axes(axes), _alone(compute, *static))


def route(compute: Compute, logits: jax.Array, bias: jax.Array | None, rule: Any) -> Layout:
    axes = *numbered("token axis", logits.ndim - 1), None
    operands = each("logits", logits, axes), each("bias", bias, [None])
    return Layout(operands, (Axes(axes), Axes(axes)), _alone(compute, rule))


def soft_max(
    compute: Compute, x: jax.Array, mask: Any, bias: Any, sinks: Any, **static: Any
) -> Layout:
    axes: list[Label] = [*numbered("axis", x.ndim - 1), None]
    if static["max_bias"] and x.ndim >= 3:
        axes[-3] = None  # ALiBi's slopes follow from the number of heads.
    operands = (
        each("x", x, axes),
        broadcast("mask", mask, axes),
        broadcast("bias", bias, axes),
        each("sinks", sinks, axes[-3:-2] or [None]),
    )
    return Layout(operands, Axes(tuple(axes)), _alone(compute, **static))


def flash_attn(
    compute: Compute, q: jax.Array, k: Any, v: Any, optional: dict[str, Any], rule: Rule
) -> Layout:
    heads = None if rule.max_bias else "heads"  # ALiBi's slopes follow from their number.
    rows = ("sequences", None, heads)[4 - q.ndim :]
    cache = *rows[:-1], *labels.unless_one(k.shape[-2:-1], [heads]), None
    logits = "sequences", heads, None, None
    others = {"mask": logits, "bias": logits, "sinks": [heads]}
    operands = (
        each("q", q, (*rows, None)),
        each("k", k, cache),
        each("v", v, cache),
        {name: broadcast(name, x, others.get(name, logits[:1])) for name, x in optional.items()},
    )
    out = Axes((*rows, None))
    return Layout(operands, (out, Axes(rows)) if rule.residual else out, _alone(compute, rule))


def rope_store(compute: Compute, given: Any, gains: Any, *static: Any) -> Layout:
    def local(split: Split, given: Any, gains: Any) -> Any:
        if split.axes("heads") == split.axes(cache[2]):
            return compute(given, gains, *static)
        # Each device has the one cache head, and JAX knows the copies equal only if q stays out.
        q, _, _ = compute(given._replace(keys=given.k, values=given.v), gains, *static)
        return q, *compute(given._replace(q=given.k), gains, *static)[1:]

    cache = "sequences", None, *labels.unless_one(given.k.shape[2:3], ["heads"]), None
    given = given._replace(
        **{name: each(name, getattr(given, name), cache) for name in ("keys", "values", "k", "v")},
        q=each("q", given.q, ("sequences", None, "heads", None)),
        cos=broadcast("cos", given.cos, ("sequences", None, None)),
        sin=broadcast("sin", given.sin, ("sequences", None, None)),
        offsets=broadcast("offset", given.offsets, ["sequences"]),
        lengths=broadcast("lengths", given.lengths, ["sequences"]),
    )
    gains = gains._replace(q=each("q_norm", gains.q, [None]), k=each("k_norm", gains.k, [None]))
    return Layout((given, gains), (given.q, given.keys, given.values), local)
