"""Adds an adapter's product to its weights, and stores the sum in a format again."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from jaxggml import QType, QuantizedArray, dequantize, quantize
from jaxggml._ops.quantize import SCALED, check_blocks
from jaxggml.models.layers._source import Adapter, Weight


def merged(name: str, weight: Weight, adapter: Adapter, qtype: QType | None) -> Weight:
    """Without a `qtype`, the sum has the weight's own format or float type."""
    if len(weight.shape) == 1:  # A matrix of one row, which architectures want in float32.
        return dequantize(_sum(dequantize(weight)[None], adapter, None))[0]
    if qtype is not None:
        check_blocks(f"merging into {name}", weight.shape, qtype)
    result: Weight = _each_sum(weight, adapter, qtype)
    return result


@functools.partial(jax.jit, static_argnums=2)
def _each_sum(weight: Weight, adapter: Adapter, qtype: QType | None) -> Weight:
    if len(weight.shape) == 2:
        return _sum(weight, adapter, qtype)
    # A matrix at a time, because all of a layer's experts can take gigabytes in float32.
    stack: Weight = jax.lax.map(lambda each: _sum(each[0], each[1], qtype), (weight, adapter))
    return stack


def _sum(weight: Weight, adapter: Adapter, qtype: QType | None) -> Weight:
    down, up = (x.astype(jnp.float32) for x in adapter)
    values = dequantize(weight) + jnp.matmul(up, down, precision="highest")
    if not isinstance(weight, QuantizedArray):
        return values.astype(weight.dtype) if qtype is None else quantize(values, qtype)
    qtype = weight.qtype if qtype is None else qtype
    # In some formats the scale sets the range, which the sum may exceed, so they get a new one. In
    # the others it is a part of the model, as for Gemma 4's experts, and stays.
    keeps_scale = qtype.is_quantized and not {qtype, weight.qtype} & SCALED
    return quantize(values, qtype, scale=weight.scale if keeps_scale else None)
