"""Reads a jaxpr as a `Program`, by following each operation's lowering down to its native calls."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, primitives
from jax.interpreters import mlir

from jaxggml._fuse.program import Call, Equation, Node, Program, Value, View
from jaxggml._ops.primitive import OPERATIONS, Kernels, result_types


def read(body: ClosedJaxpr, operands: Sequence[Any], platform: str, inlined: Primitive) -> Program:
    """`inlined` is a primitive that stands for the jaxpr in its parameter `body`."""
    reader = _Reader(platform, inlined)
    results = reader.read(body, [_view(jax.typeof(x), x) for x in operands])
    return Program(reader.nodes, results)


class _Reader:
    def __init__(self, platform: str, inlined: Primitive) -> None:
        self.nodes: list[Node] = []
        self._platform, self._inlined = platform, inlined
        self._lowered: dict[int, ClosedJaxpr] = {}  # Layers that share a jaxpr are lowered once.

    def read(self, closed: ClosedJaxpr, operands: Sequence[View]) -> list[View]:
        jaxpr = closed.jaxpr
        views = dict(zip(jaxpr.invars, operands, strict=True))
        for var, constant in zip(jaxpr.constvars, closed.consts, strict=True):
            views[var] = _view(var.aval, constant)

        def view_of(atom: Any) -> View:
            return _view(atom.aval, atom.val) if isinstance(atom, Literal) else views[atom]

        for equation in jaxpr.eqns:
            results = self._add(equation, [view_of(atom) for atom in equation.invars])
            views.update(zip(equation.outvars, results, strict=True))
        return [view_of(atom) for atom in jaxpr.outvars]

    def _add(self, equation: JaxprEqn, operands: list[View]) -> list[View]:
        primitive, params = equation.primitive, equation.params
        if primitive is primitives.jit_p:
            return self.read(params["jaxpr"], operands)
        if primitive is self._inlined:
            return self.read(params["body"], operands)
        if primitive in OPERATIONS:
            return self.read(self._lower(equation), operands)
        if _only_reshapes(equation):
            return [View(operands[0].value, _type_of(equation.outvars[0]).shape)]
        if _only_retypes(equation) and operands[0].value.is_literal:  # It stays a constant.
            value, shape = operands[0]
            varying = _type_of(equation.outvars[0]).manual_axis_type.varying
            return [View(dataclasses.replace(value, varying=varying), shape)]
        results = [_view(var.aval) for var in equation.outvars]
        if primitive is _call_p:
            attributes = dict(params["attributes"])
            self.nodes.append(
                Call(operands, [*results], params["name"], attributes, params["in_place"])
            )
        else:
            self.nodes.append(Equation(operands, results, equation))
        return results

    def _lower(self, equation: JaxprEqn) -> ClosedJaxpr:
        if id(equation) not in self._lowered:
            lower = functools.partial(
                OPERATIONS[equation.primitive].lower, self._platform, _Recorder, **equation.params
            )
            with equation.ctx.manager:
                lowered = jax.make_jaxpr(lower)(*map(_type_of, equation.invars))
            self._lowered[id(equation)] = lowered
        return self._lowered[id(equation)]


def _type_of(atom: Any) -> Any:
    return atom.aval


def _view(aval: Any, given: Any = None) -> View:
    return View(Value(aval.shape, aval.dtype, aval.manual_axis_type.varying, given), aval.shape)


def _only_retypes(equation: JaxprEqn) -> bool:
    """Whether it changes just the varying axes or the weak type, as shard_map does to constants."""
    return (
        equation.primitive.name in ("pvary", "convert_element_type")
        and _type_of(equation.invars[0]).dtype == _type_of(equation.outvars[0]).dtype
    )


def _only_reshapes(equation: JaxprEqn) -> bool:
    name, params = equation.primitive.name, equation.params
    if name not in ("reshape", "squeeze", "broadcast_in_dim", "slice", "transpose"):
        return False
    before, after = _type_of(equation.invars[0]), _type_of(equation.outvars[0])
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


class _Recorder(Kernels):
    """Leaves a native call in the jaxpr as an equation that is easy to read."""

    def call(
        self, name: str, results: Any, *operands: jax.Array, in_place: int = 0, **attributes: Any
    ) -> Any:
        shapes, tree = jax.tree.flatten(results)
        arrays = _call_p.bind(
            *operands,
            kernels=Kernels(self.platform, self.path),
            name=name,
            results=tuple(shapes),
            in_place=in_place,
            attributes=tuple(attributes.items()),
        )
        return jax.tree.unflatten(tree, arrays)


def _make_call(*operands: jax.Array, **params: Any) -> Any:
    attributes: Mapping[str, Any] = dict(params["attributes"], in_place=params["in_place"])
    return params["kernels"].call(params["name"], params["results"], *operands, **attributes)


_call_p = Primitive("jaxggml_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *avals, results, **_: result_types(avals[0], results))
# For a call inside control flow, which the reader does not enter.
mlir.register_lowering(_call_p, mlir.lower_fun(_make_call, multiple_results=True))
