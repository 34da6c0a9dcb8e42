"""The tangents of the products.

Without a bias or a gate, a product is linear in its activations, in float weights and in a scale.
So its tangent is a sum of more such products, and it and its transposed form are each other's
backward pass. The rest is built from those.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jaxggml._core import derivatives
from jaxggml._core.stack import FLOAT32, Stack


def product_jvp(call: Any, tangents: Any) -> tuple[Any, Any]:
    """For a call with the operands `x` and `w`, and perhaps `gate` and `ids`."""
    if getattr(call, "gate", None) is not None:  # The fused kernel keeps neither sum.
        dtype = call.dtype if call.dtype == call.kept_dtype() else FLOAT32
        return derivatives.push(
            lambda own: own.in_halves(type(own).bind, dtype), [call], [tangents]
        )
    y, w, moved = call.bind(), dataclasses.replace(call.w, bias=None), tangents.w
    # In each term, one operand gives way to its own tangent.
    terms = [] if tangents.x is None else [call.replace(x=tangents.x, w=w).bind()]
    for part in ("data", "scale"):
        if (slope := getattr(moved, part)) is not None:
            terms.append(call.replace(w=dataclasses.replace(w, **{part: slope})).bind())
    if moved.bias is not None:
        bias = _by_job(moved.bias, getattr(call, "ids", None))
        terms.append(jnp.broadcast_to(bias, y.shape).astype(y.dtype))
    return y, functools.reduce(operator.add, terms)


def check_linear(w: Stack, gate: Stack | None) -> None:
    if gate is not None or w.bias is not None:
        raise TypeError("a product with a bias or a gate is not linear, so it has no transpose")


def _by_job(bias: jax.Array, ids: jax.Array | None = None) -> jax.Array:
    """`bias[G, N]`, in a form that broadcasts against the product."""
    bias, count = bias.astype(FLOAT32), bias.shape[0]
    if ids is None:
        return bias[:, None]
    if count == 0:
        return bias.sum(0)
    return bias.at[jnp.where(ids < 0, count, ids)].get(mode="fill", fill_value=0)
