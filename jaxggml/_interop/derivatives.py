"""Rules for functions with a custom derivative, which keep it by interpreting JAX's use of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import JaxprEqn
from jax.interpreters.ad import zeros_like_aval

from jaxggml._core.jaxprs import bind
from jaxggml._interop.tracing import Runner, trace
from jaxggml._interop.view import View


def _dense(interpreter: Runner, values: Iterable[Any]) -> list[Any]:
    return [interpreter.dense(y, "a function with a custom derivative returns it") for y in values]


def _moving(operands: Sequence[Any], moves: Callable[[Any], bool]) -> list[int]:
    """The places of the operands that are being differentiated."""

    def any_moves(operand: Any) -> bool:
        return any(map(moves, jax.tree.leaves(operand, lambda x: isinstance(x, CustomVJPPrimal))))

    places = [i for i, operand in enumerate(operands) if any_moves(operand)]
    for operand in (operands[i] for i in places):
        if isinstance(operand, View):
            raise NotImplementedError(
                f"quantized: the scale of {operand.name} cannot be differentiated through a "
                "function with a custom derivative; apply stop_gradient to the weight"
            )
    return places


def _of_moving(
    equation: JaxprEqn, operands: Sequence[Any], places: Sequence[int]
) -> tuple[Callable[..., list[Any]], list[Any]]:
    """The equation as a function of some of its operands, and those."""

    def function(*moved: Any) -> list[Any]:
        given = dict(zip(places, moved, strict=True))
        return bind(equation, [given.get(i, operand) for i, operand in enumerate(operands)])

    return function, [operands[i] for i in places]


def _custom_jvp(interpreter: Runner, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    @jax.custom_jvp
    def call(*operands: Any) -> list[Any]:
        return _dense(interpreter, interpreter.run(equation.params["call_jaxpr"], operands))

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        places = _moving(tangents, lambda leaf: not isinstance(leaf, SymbolicZero))
        slopes = [tangents[i] for i in places]

        def original(operands: list[Any]) -> Any:
            return jax.jvp(*_of_moving(equation, operands, places), slopes)

        traced = trace(original, [atom.aval for atom in equation.invars])
        results = _dense(interpreter, interpreter.run(traced, primals))
        return results[: len(equation.outvars)], results[len(equation.outvars) :]

    call.defjvp(jvp, symbolic_zeros=True)
    return call(*operands)


def _custom_vjp(interpreter: Runner, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    count = len(equation.outvars)

    @jax.custom_vjp
    def call(*operands: Any) -> list[Any]:
        return _dense(interpreter, interpreter.run(equation.params["call_jaxpr"], operands))

    def forward(*primals: Any) -> tuple[list[Any], Any]:
        places = _moving(primals, lambda leaf: leaf.perturbed)

        def original(operands: list[Any]) -> Any:
            function, moving = _of_moving(equation, operands, places)
            return jax.vjp(function, *moving)

        traced = trace(original, [atom.aval for atom in equation.invars])
        results = interpreter.run(traced, custom_vjp_primal_tree_values(primals))

        def pull(residuals: list[Any], cotangents: list[Any]) -> tuple[Any, ...]:
            pulled = trace(lambda pullback: pullback(cotangents), traced.types[1])
            slopes = _dense(interpreter, interpreter.run(pulled, residuals))
            return tuple(map(dict(zip(places, slopes, strict=True)).get, range(len(primals))))

        return _dense(interpreter, results[:count]), jax.tree_util.Partial(pull, results[count:])

    def backward(pull: Callable[..., tuple[Any, ...]], cotangents: list[Any]) -> tuple[Any, ...]:
        return pull(
            [zeros_like_aval(c.aval) if isinstance(c, SymbolicZero) else c for c in cotangents]
        )

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(*operands)


RULES: dict[str, Callable[..., list[Any]]] = {
    "custom_jvp_call": _custom_jvp,
    "custom_vjp_call": _custom_vjp,
}
