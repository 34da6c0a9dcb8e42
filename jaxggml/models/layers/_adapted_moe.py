"""`moe` for experts that may have adapters.

An adapter adds to a product within the expert, which `moe` never shows. So the routed experts, or
the shared one, become separate products if they have any.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

import jaxggml as jg
from jaxggml.models.layers._basic import Linear, project
from jaxggml.models.layers._mlp import activate, gated
from jaxggml.models.layers._source import Adapter
from jaxggml.models.layers._step import Step

_ROUTED = {"gate", "up", "gate_up", "down"}
_SHARED = {"shared_gate", "shared_up", "shared_down"}


def adapted_moe(
    x: jax.Array,
    weights: jax.Array,
    ids: jax.Array,
    keywords: Mapping[str, Any],
    adapters: Mapping[str, Adapter],
    step: Step,
) -> jax.Array:
    """`moe` with these `keywords`, in float32. `adapters` has the same names for the matrices."""
    moe = functools.partial(
        jg.moe, x, weights, ids, precision=step.precision, preferred_element_type=jnp.float32
    )
    if not adapters.keys() & (_ROUTED | _SHARED):
        return moe(**keywords)
    linears = {
        name: Linear(keywords[name], keywords.get(f"{name}_bias"), adapters.get(name))
        for name in _ROUTED | _SHARED
        if keywords.get(name) is not None
    }
    if not linears.keys() & {"gate", "gate_up"}:
        raise ValueError("experts without a gate take no adapters")
    unit = {name: value for name, value in keywords.items() if name.startswith("glu")}
    if adapters.keys() & _ROUTED:
        y = _routed(x, weights, ids, linears, unit, step)
    else:
        y = moe(**{name: w for name, w in keywords.items() if not name.startswith("shared_")})
    if "shared_up" not in linears:
        return y
    hidden = gated(linears["shared_gate"], linears["shared_up"], x, unit, precision=step.precision)
    shared, weight = linears["shared_down"](hidden, step), keywords.get("shared_weight")
    return y + (shared if weight is None else weight * shared)


def _routed(
    x: jax.Array,
    weights: jax.Array,
    ids: jax.Array,
    linears: Mapping[str, Linear],
    unit: Mapping[str, Any],
    step: Step,
) -> jax.Array:
    product = {"ids": ids, "precision": step.precision}
    if "gate_up" in linears:
        gate, up = jnp.split(project(linears["gate_up"], x, **product), 2, -1)
        hidden = activate(gate, up, **unit)
    else:
        hidden = gated(linears["gate"], linears["up"], x, unit, **product)
    # An expert's result can be past float16's range, though not bfloat16's.
    dtype = jnp.bfloat16 if x.dtype == jnp.bfloat16 else jnp.float32
    results = project(linears["down"], hidden, **product, preferred_element_type=dtype)
    # `fuse` takes a sum only along the last axis.
    return (results.astype(jnp.float32) * weights[..., None].astype(jnp.float32)).mT.sum(-1)
