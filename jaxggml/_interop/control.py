"""Rules for the primitives that hold jaxprs. Each is rebuilt from JAX's public functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxggml._interop.tracing import Runner
from jaxggml._interop.view import NeedsValues, View


def _call(interpreter: Runner, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    params = equation.params
    return interpreter.run(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], operands)


def _remat(interpreter: Runner, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    params = equation.params
    prevent_cse = bool(np.any(params["prevent_cse"]))
    if params["differentiated"] and prevent_cse:
        # This is already the recomputation, which XLA must not merge with the forward pass.
        operands = lax.optimization_barrier(operands)
    body = functools.partial(interpreter.run, params["jaxpr"])
    return list(jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])(operands))


def _carried(interpreter: Runner, values: Sequence[Any]) -> list[Any]:
    # JAX has already made constants of the carries that a loop leaves alone.
    return [interpreter.dense(value, "a loop changes it") for value in values]


def _scan(interpreter: Runner, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    params, body = equation.params, equation.params["jaxpr"]

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        # The parameters that hold these counts differ between JAX's versions.
        pairs = zip(outer, inner, strict=True)
        return sum(atom.aval.shape == aval.shape for atom, aval in pairs)

    carries = unstacked(equation.outvars, body.out_avals)
    end = unstacked(equation.invars, body.in_avals)
    constants, first = operands[: end - carries], operands[end - carries : end]

    def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = interpreter.run(body, [*constants, *carry, *xs])
        return _carried(interpreter, results[:carries]), results[carries:]

    xs = [x.for_scan() if isinstance(x, View) else x for x in operands[end:]]
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    last, ys = lax.scan(step, _carried(interpreter, first), xs, **options)
    return [*last, *(y.after_scan() if isinstance(y, View) else y for y in ys)]


def _while(interpreter: Runner, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    params = equation.params
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(carry: list[Any]) -> Any:
        return interpreter.run(params["cond_jaxpr"], [*operands[:middle], *carry])[0]

    def step(carry: list[Any]) -> list[Any]:
        results = interpreter.run(params["body_jaxpr"], [*operands[middle:end], *carry])
        if not params["cond_jaxpr"].out_avals[0].shape:
            return _carried(interpreter, results)
        # Under vmap, each element of the batch stops on its own.
        active = goes_on(carry)
        return [
            lax.select(lax.broadcast_in_dim(active, old.shape, range(active.ndim)), new, old)
            for new, old in zip(_carried(interpreter, results), carry, strict=True)
        ]

    first = _carried(interpreter, operands[end:])
    return lax.while_loop(lambda carry: jax.numpy.any(goes_on(carry)), step, first)


def _cond(interpreter: Runner, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    def branch(jaxpr: Any) -> list[Any]:
        results = interpreter.run(jaxpr, operands[1:])
        return [interpreter.dense(y, "a branch of cond returns it") for y in results]

    if equation.params.get("branches_platforms") is not None:
        raise NeedsValues("chooses by platform")
    branches = [functools.partial(branch, jaxpr) for jaxpr in equation.params["branches"]]
    return list(lax.switch(operands[0], branches))


RULES: dict[str, Callable[..., list[Any]]] = {
    "closed_call": _call,
    "cond": _cond,
    "eval_jaxpr": _call,
    "jit": _call,
    "remat2": _remat,
    "scan": _scan,
    "while": _while,
}
