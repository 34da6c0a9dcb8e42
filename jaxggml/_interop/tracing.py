"""Makes jaxprs, and applies their equations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval


class Traced(NamedTuple):
    jaxpr: Any
    consts: Sequence[Any]
    types: Any  # Of the results, in their tree.


def trace(function: Callable[..., Any], *types: Any) -> Traced:
    """Leaves out unused work, which could otherwise be taken for a reason to dequantize."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*types)
    live, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
    results = jax.tree.unflatten(jax.tree.structure(shapes), closed.out_avals)
    return Traced(live, closed.consts, results)


def bind(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Applies an equation as it stands."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]
