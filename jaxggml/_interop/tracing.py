"""Makes jaxprs for the interpreter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.extend.core import Var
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


def without_forwarding(traced: Traced) -> Traced:
    """The same function, whose results that are only passed through come straight from its inputs.

    NNX's `scan` and `remat` return every weight that they are given, which would copy it.
    """
    jaxpr = traced.jaxpr.replace(outvars=_origins(traced.jaxpr))
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return traced._replace(jaxpr=live)


def _origins(jaxpr: Any) -> list[Any]:
    """For each result, the earliest variable that is known to have its value."""
    origins: dict[Var, Any] = {}

    def origin(atom: Any) -> Any:
        return origins.get(atom, atom) if isinstance(atom, Var) else atom

    for equation in jaxpr.eqns:
        if (name := equation.primitive.name) not in ("jit", "remat2", "scan"):
            continue
        body = getattr(equation.params["jaxpr"], "jaxpr", equation.params["jaxpr"])
        operands = dict(zip(body.invars, equation.invars, strict=True))
        for result, inner in zip(equation.outvars, _origins(body), strict=True):
            if not isinstance(inner, Var) or inner not in operands:
                continue
            # Of a scan's, only what it unstacks and stacks again is as it was.
            if name != "scan" or operands[inner].aval == result.aval != inner.aval:
                origins[result] = origin(operands[inner])
    return list(map(origin, jaxpr.outvars))


class Runner(Protocol):
    """What the rules for nested jaxprs need of the interpreter that calls them."""

    def run(self, program: Any, operands: Sequence[Any]) -> list[Any]: ...

    def dense(self, value: Any, why: str) -> Any: ...
