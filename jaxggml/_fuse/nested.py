"""Reaches the bodies of loops, branches and `shard_map`s."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxggml._core.jaxprs import open_jaxpr
from jaxggml._core.operation import is_operation
from jaxggml._core.sharding.mapped import mapped_p
from jaxggml._core.symbolic import is_symbolic

# The parameters that hold their jaxprs.
_BODIES = {
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
}


def bodies(equation: JaxprEqn) -> Iterator[Any]:
    """Every jaxpr among the equation's parameters."""
    for param in equation.params.values():
        yield from (x for x in (param if type(param) is tuple else [param]) if hasattr(x, "eqns"))


def has_operations(body: Any) -> bool:
    return any(
        is_operation(each) or each.primitive is mapped_p or any(map(has_operations, bodies(each)))
        for each in open_jaxpr(body).eqns
    )


def with_bodies(equation: JaxprEqn, wrap: Callable[[Any, list[Any]], Any]) -> dict[str, Any]:
    """New parameters, in which each body that has operations computes `wrap(body, operands)`."""

    def wrapped(body: Any) -> Any:
        if type(body) is tuple:
            return tuple(map(wrapped, body))
        if not has_operations(body):
            return body
        jaxpr = open_jaxpr(body)
        types = [var.aval for var in jaxpr.invars]
        new = traced_at(jaxpr.eqns[0], lambda *operands: wrap(body, list(operands)), types)
        if new.consts:
            return body
        return new.jaxpr if body is jaxpr and type(new) is not type(body) else new

    return {
        name: wrapped(equation.params[name]) for name in _BODIES.get(equation.primitive.name, ())
    }


def traced_at(equation: JaxprEqn, function: Callable[..., Any], types: list[Any]) -> Any:
    """Traces `function` on the mesh that `equation` was traced on, inside any `shard_map`."""
    with equation.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
        return jax.make_jaxpr(function, axis_env=axes)(*types)


def has_symbolic_sizes(body: Any) -> bool:
    jaxpr = open_jaxpr(body)
    made = (var for equation in jaxpr.eqns for var in equation.outvars)
    shapes = (getattr(var.aval, "shape", ()) for var in (*jaxpr.invars, *made))
    return any(is_symbolic(size) for shape in shapes for size in shape)
