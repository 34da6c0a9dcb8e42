"""Derivatives of the operations on rows, each from a form in plain JAX."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxggml import _scale
from jaxggml._array import QuantizedArray
from jaxggml._autodiff import rules
from jaxggml._ops import get_rows, rms_norm, rope_store, route, set_rows, soft_max
from jaxggml._ops.dequantize import dequantize_p
from jaxggml._ops.operands import DType, Stack, qtype_of
from jaxggml._ops.quantize import quantize_p
from jaxggml._ops.search import search_p
from jaxggml._qtype import QType

_FLOAT32 = jnp.dtype(jnp.float32)


def _dequantize(w: Stack, *, dtype: DType) -> jax.Array:
    if w.scale is None:
        return w.data.astype(dtype)  # Without a scale, only floats can move.
    values = dequantize_p(dataclasses.replace(w, scale=None), dtype=_FLOAT32)
    return (values * _scale.of_values(w.scale, w.shape)).astype(dtype)


def _get_rows(w: Stack, ids: jax.Array, *, dtype: DType) -> jax.Array:
    count, rows, columns = w.shape
    if w.scale is None or count * rows == 0:
        return get_rows.plain(w, ids, dtype=dtype)
    values = get_rows.get_rows_p(dataclasses.replace(w, scale=None), ids, dtype=_FLOAT32)
    factors = _scale.of_rows(w.scale, ids.clip(0, count * rows - 1), rows, columns)
    return (values * factors).astype(dtype)


def _quantize(encode: Any, operands: Any, tangents: Any, *, qtype: QType) -> tuple[Any, Any]:
    if tangents[0] is not None:
        raise TypeError(
            f"quantize: rounding to {qtype} has no derivative; pass x through "
            "jax.lax.stop_gradient first"
        )
    return encode(*operands, qtype=qtype), None


def _set_rows(operands: Any, tangents: Any, *, axis: int, **static: Any) -> tuple[Any, Any]:
    def write(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        if ids.size == 0:
            return table
        places = set_rows.places(ids, table.shape[axis], rows.shape[: axis + 1])
        return set_rows.scatter(table, places, rows.astype(table.dtype))

    result, qtype = set_rows.set_rows_p(*operands, axis=axis, **static), qtype_of(operands[0])
    if qtype is not None and qtype.is_quantized and tangents[2] is not None:
        # A zero would silently cut the keys and values out of a model's gradient.
        raise TypeError(
            f"rows that set_rows or rope_store encodes as {qtype} have no derivative; use an F32, "
            "F16 or BF16 table, or pass the rows through jax.lax.stop_gradient"
        )
    if isinstance(operands[0], QuantizedArray):
        return result, None
    return result, rules.push(write, operands, tangents)[1]


def _route(operands: Any, tangents: Any, *, rule: route.Rule) -> tuple[Any, Any]:
    # The kernel's own ids, since another form might break a near tie differently.
    weights, ids = route.route_p(*operands, rule=rule)

    def weigh(logits: jax.Array, bias: jax.Array | None) -> jax.Array:
        wide = logits.astype(_FLOAT32)
        return route.weights_of(wide, route.scores_of(wide, rule), ids, rule)

    return (weights, ids), (rules.push(weigh, operands, tangents)[1], None)


rules.define_like(dequantize_p, _dequantize)
rules.define_like(get_rows.get_rows_p, _get_rows)
rules.define_like(rms_norm.rms_norm_p, rms_norm.plain)
rules.define_like(rope_store.rope_store_p, rope_store.plain)
rules.define_like(soft_max.soft_max_p, soft_max.plain)
rules.define(quantize_p, functools.partial(_quantize, quantize_p))
rules.define(search_p, functools.partial(_quantize, search_p))
rules.define(route.route_p, _route)
rules.define(set_rows.set_rows_p, _set_rows)
