"""Evaluates a jaxpr in which some values are `View`s."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn
from jax.interpreters.ad import zeros_like_aval

from jaxggml._core.jaxprs import bind, context_of, interpret
from jaxggml._interop import control, derivatives, layout, meshes, products
from jaxggml._interop.view import NeedsValues, View

_NESTED = control.RULES | derivatives.RULES
_RULES = layout.RULES | products.RULES
# What a lookup is made of.
_ON_ANY_MESH = ("convert_element_type", "gather", "jit", "reshard")


@dataclasses.dataclass(frozen=True)
class Interpreter:
    strict: bool

    def run(self, program: Any, operands: Sequence[Any]) -> list[Any]:
        """`program` is a `Traced`, or a jaxpr, closed or not."""

        def apply(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
            with context_of(equation):
                return self._apply(equation, operands)

        return interpret(program, operands, apply)

    def dense(self, value: Any, why: str) -> Any:
        """`value` as a plain array."""
        if not isinstance(value, View):
            return value
        what = f"{value.name} ({value.stored.qtype}, used with shape {value.shape})"
        if self.strict:
            raise ValueError(f"quantized: {what} would be dequantized, because {why}")
        warnings.warn(f"quantized: {what} is dequantized, because {why}", RuntimeWarning, 2)
        return meshes.on_current_mesh(value).dequantize()

    def _apply(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        if not any(isinstance(operand, View) for operand in operands):
            return bind(equation, operands)
        name = equation.primitive.name
        if name not in _ON_ANY_MESH:
            operands = list(map(meshes.on_current_mesh, operands))
        try:
            if name in _NESTED:
                return _NESTED[name](self, equation, operands)
            if name not in _RULES:
                raise NeedsValues("has no quantized form")
            result: Any = equation.outvars[0].aval
            if not equation.primitive.multiple_results and 0 in result.shape:
                return [zeros_like_aval(result)]
            results = _RULES[name](result, *operands, **equation.params)
            if equation.primitive.multiple_results:
                return list(results)
            return [meshes.sharded_as(result, results)]
        except NeedsValues as reason:
            why = f"{name} at {source_info_util.summarize(equation.source_info)} {reason}"
        return bind(equation, [self.dense(operand, why) for operand in operands])
