"""The interpreter of jaxprs, which `fuse` and `quantized` each give their own rules."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal


def interpret(
    program: Any,
    operands: Sequence[Any],
    apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    constant: Callable[[Any, Any], Any] = lambda value, aval: value,
) -> list[Any]:
    """Evaluates a jaxpr, closed or not, on values of any kind.

    Args:
        apply: Gives an equation's results from its operands.
        constant: Makes a value from a literal or a constant, and its type.
    """
    jaxpr = open_jaxpr(program)
    values = dict(zip(jaxpr.invars, operands, strict=True))
    for var, value in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
        values[var] = constant(value, var.aval)
    # Outside jit, a value that is kept past its last use holds memory.
    last_use = {atom: each for each in jaxpr.eqns for atom in _variables(each.invars)}
    last_use.update(dict.fromkeys(_variables(jaxpr.outvars)))

    def read(atom: Any) -> Any:
        return constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = apply(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
        for atom in _variables(equation.invars):
            if last_use.get(atom) is equation:
                values.pop(atom, None)
    return list(map(read, jaxpr.outvars))


@contextlib.contextmanager
def context_of(equation: JaxprEqn) -> Iterator[None]:
    """What is traced within it has the equation's mesh, name and place in the user's code."""
    source = equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        yield


def open_jaxpr(program: Any) -> Any:
    return getattr(program, "jaxpr", program)


def bind(equation: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Applies an equation, with any `changes` to its parameters."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return list(results) if primitive.multiple_results else [results]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
