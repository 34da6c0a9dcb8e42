"""Reads a jaxpr as a `Program`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jaxggml._core.jaxprs import interpret
from jaxggml._core.operation import call_in, is_operation, result_avals
from jaxggml._core.plan.steps import View
from jaxggml._fuse.program import Call, Equation, Given, Node, Program

# The primitives that only call a jaxpr, and the parameter that has it. A program is read when it is
# lowered, so custom derivatives have had their use.
_CALLS = {
    "jit": "jaxpr",
    "jaxggml_fuse": "body",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
}
_IDENTITIES = ("convert_element_type", "copy", "name", "pvary", "reshard", "stop_gradient")
_ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "sqrt": np.sqrt,
    "convert_element_type": lambda x: x,
}


def read(body: Any, operands: Sequence[Any]) -> Program:
    nodes: list[Node] = []
    results = read_into(nodes, body, [Given.view(x, jax.typeof(x)) for x in operands])
    return Program.of(nodes, results)


def read_into(
    nodes: list[Node], body: Any, operands: Sequence[View], callers: tuple[JaxprEqn, ...] = ()
) -> list[View]:
    def add(equation: JaxprEqn, operands: list[View]) -> list[View]:
        if (inner := inlined(equation)) is not None:
            return read_into(nodes, inner, operands, (equation, *callers))
        name, types = equation.primitive.name, [var.aval for var in equation.outvars]
        if name in _SPELLED_OUT:
            simpler = traced(equation, lambda *xs: _SPELLED_OUT[name](*xs, **equation.params))
            return read_into(nodes, simpler, operands)
        if _moves_nothing(equation):
            return [operands[0].reshape(types[0].shape)]  # type: ignore[attr-defined]
        if (number := _folded(name, operands, types)) is not None:
            return [Given.view(number, types[0])]
        results = list(map(View.new, types))
        if not is_operation(equation):
            nodes.append(Equation(operands, results, equation, callers))
        else:
            call = call_in(equation, operands)
            nodes.append(
                Call(call, dict(zip(call.result_types(), results, strict=True)), source=equation)
            )
        return results

    return interpret(body, operands, add, Given.view)


def inlined(equation: JaxprEqn) -> Any:
    """The jaxpr that takes the equation's place, if it only calls one."""
    name = equation.primitive.name
    if name == "remat2" and equation.params["differentiated"]:
        return None  # This is the recomputation, which XLA must not merge with the forward pass.
    return equation.params[_CALLS[name]] if name in _CALLS else None


def traced(
    equation: JaxprEqn, function: Callable[..., Any], like: Sequence[Any] | None = None
) -> Any:
    """The jaxpr of `function` in place of `equation`, for its operands or ones `like` these."""
    types: list[Any] = [atom.aval for atom in equation.invars]
    if like is not None:
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like)
        types = result_avals(equation.outvars[0].aval, shapes)
    with source_info_util.user_context(equation.source_info.traceback), equation.ctx.manager:
        return jax.make_jaxpr(function)(*types)


def _split(x: jax.Array, *, sizes: Sequence[int], axis: int) -> list[jax.Array]:
    ends = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return [lax.slice_in_dim(x, first, end, axis=axis) for first, end in ends]


def _unstack(x: jax.Array, *, axis: int) -> list[jax.Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _stack(*arrays: jax.Array, axis: int) -> jax.Array:
    return lax.concatenate([lax.expand_dims(x, [axis]) for x in arrays], axis)


# Primitives that the later passes need not know.
_SPELLED_OUT: dict[str, Callable[..., Any]] = {
    "split": _split,
    "stack": _stack,
    "unstack": _unstack,
}


def _folded(name: str, operands: Sequence[View], types: Sequence[Any]) -> Any:
    """The result of arithmetic on float constants, such as `jnp.sqrt(2 / jnp.pi)`."""
    if (
        name not in _ON_CONSTANTS
        or types[0].shape
        or not jnp.issubdtype(types[0].dtype, jnp.floating)
    ):
        return None
    numbers = [view.value.number if isinstance(view.value, Given) else None for view in operands]
    if any(number is None or np.iscomplexobj(number) for number in numbers):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_ON_CONSTANTS[name](*numbers)).astype(types[0].dtype)


def _moves_nothing(equation: JaxprEqn) -> bool:
    """Whether its result has its operand's bytes, in the same order and on the same devices."""
    name, params = equation.primitive.name, equation.params
    if name not in (*_IDENTITIES, "reshape", "squeeze", "broadcast_in_dim", "slice", "transpose"):
        return False
    before: Any = equation.invars[0].aval
    after: Any = equation.outvars[0].aval
    if name in _IDENTITIES:
        meshes = {x.sharding.mesh for x in (before, after) if not x.sharding.mesh.empty}
        same = before.dtype == after.dtype and before.sharding.spec == after.sharding.spec
        return same and len(meshes) <= 1
    if name == "broadcast_in_dim":  # It can transpose too.
        places = zip(params["broadcast_dimensions"], before.shape, strict=True)
        moved = [place for place, size in places if size > 1]
    else:
        order = params.get("permutation") or (name == "reshape" and params["dimensions"]) or ()
        moved = [axis for axis in order if before.shape[axis] > 1]
    return (
        math.prod(before.shape) == math.prod(after.shape)
        and moved == sorted(moved)
        and not any((*before.sharding.spec, *after.sharding.spec))
    )
