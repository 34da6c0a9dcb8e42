"""Recognizes an RMS norm that is written in `jax.numpy`, however its factors are arranged.

From each sum of squares along the last axis, it follows the arithmetic forwards for as long as the
values have the form of a `_Term`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from jaxggml._core.plan.steps import Value, View
from jaxggml._core.stack import is_kernel_float
from jaxggml._fuse.program import Call, Equation, Given, Node, Program
from jaxggml._ops.rms_norm.operation import RmsNorm

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5}


class _Term(NamedTuple):
    """`constant * (slope * sum(x * x) + offset) ** power`, perhaps times `x` and a `gain`."""

    x: View  # [rows, K]
    slope: float = 1.0
    offset: float = 0.0
    power: float = 1.0
    constant: float = 1.0
    times_x: bool = False
    gain: View | None = None

    def raised(self, power: float) -> _Term | None:
        if self.times_x or self.gain or not 1e-30 < self.constant < 1e30 or not abs(power) <= 2:
            return None
        return self._replace(power=self.power * power, constant=self.constant**power)

    def plus(self, number: float) -> _Term | None:
        if self.times_x or self.gain or self.power != 1 or not (self.constant > 0 and number >= 0):
            return None
        c = self.constant
        return self._replace(slope=c * self.slope, offset=c * self.offset + number, constant=1.0)


def recognize_norms(program: Program) -> Program:
    terms: dict[Value, _Term] = {}
    changes: dict[Node, list[Node]] = {}
    for node in program.nodes:
        if isinstance(node, Equation) and (term := _term_of(node, terms, program)):
            terms[node.results[0].value] = term
            if norm := _as_norm(term, node):
                changes[node] = [norm]  # If a later node extends it, this one goes unused.
    return program.replacing(changes)


def _term_of(node: Equation, terms: dict[Value, _Term], program: Program) -> _Term | None:
    if len(node.results) != 1 or not is_kernel_float(node.results[0].dtype):
        return None
    if node.name == "reduce_sum":
        x, axes = _squared(node.operands[0], program), tuple(node.params["axes"])
        if x is None or axes != (len(x.shape) - 1,) or x.shape[-1] < 2 or x.size == 0:
            return None
        return _Term(x.reshape((x.size // x.shape[-1], x.shape[-1])))
    for position, view in enumerate(node.operands):
        term = terms.get(view.value)
        if (
            term
            and _keeps_rows(node, view, term.x)
            and (new := _applied(node, position, term, program))
        ):
            return new
    return None


def _squared(view: View, program: Program) -> View | None:
    """The values whose squares `view` holds."""
    square = program.equation(
        program.before_casts(view, exact=True), "square", "integer_pow", "mul", "pow"
    )
    if square is None:
        return None
    x, *others = (program.before_casts(each, exact=True) for each in square.operands)
    if square.name == "mul":
        is_square = others == [x]
    else:
        is_square = (program.constant(others[0]) if others else square.params.get("y", 2)) == 2
    return x.reshape(view.shape) if is_square and x.size == view.size else None


def _keeps_rows(node: Equation, operand: View, x: View) -> bool:
    """Whether each element of the result belongs to the same row of `x` as the operand's does."""
    (rows, columns), result = x.shape, node.results[0]
    if result.size == operand.size:
        return node.name != "broadcast_in_dim"
    if result.size != x.size or operand.size != rows or result.shape[-1] != columns:
        return False
    if node.name != "broadcast_in_dim":
        return operand.shape[-1:] in ((), (1,))
    places = zip(node.params["broadcast_dimensions"], operand.shape, strict=True)
    moved = [place for place, size in places if size > 1]
    return moved == sorted(moved) and len(result.shape) - 1 not in moved


def _applied(node: Equation, position: int, term: _Term, program: Program) -> _Term | None:
    """The result of `node`, whose operand at `position` is `term`."""
    if node.name in ("convert_element_type", "broadcast_in_dim"):
        return term
    if node.name in (*_POWERS, "integer_pow"):
        return term.raised(_POWERS.get(node.name) or node.params["y"])
    if node.name not in ("add", "mul", "div", "pow"):
        return None
    other = node.operands[1 - position]
    number = None if (constant := program.constant(other)) is None else float(constant)
    if node.name == "add":
        return None if number is None else term.plus(number)
    if node.name == "pow":
        return None if number is None or position else term.raised(number)
    if node.name == "div" and position == 0:
        return term._replace(constant=term.constant / number) if number else None
    factor = term if node.name == "mul" else term.raised(-1)
    if factor is None or number is not None:
        return (factor and number and factor._replace(constant=factor.constant * number)) or None
    return _times(factor, other, program) if node.results[0].size == term.x.size else None


def _times(term: _Term, other: View, program: Program) -> _Term | None:
    """`term` times an array that is `x`, a gain, or their product."""
    source = program.before_casts(other, exact=True)
    centred = program.equation(source, "sub")  # Flax subtracts a mean of zero.
    if (
        centred
        and program.constant(centred.operands[1]) == 0
        and centred.operands[0].size == other.size
    ):
        source = program.before_casts(centred.operands[0], exact=True)
    if source.value is term.x.value:
        return None if term.times_x else term._replace(times_x=True)
    if not term.times_x and (product := program.equation(source, "mul")):
        for first, second in (product.operands, product.operands[::-1]):
            if program.before_casts(first, exact=True).value is term.x.value:
                is_whole = product.results[0].size == term.x.size
                return _times(term._replace(times_x=True), second, program) if is_whole else None
    gain = None if term.gain else program.row_vector(other, term.x.shape[1])
    return None if gain is None else term._replace(gain=gain)


def _as_norm(term: _Term, node: Equation) -> Call | None:
    if not term.times_x or term.power != -0.5 or not is_kernel_float(term.x.dtype):
        return None
    columns, (y,) = term.x.shape[1], node.results
    mean_slope = term.slope * columns
    constant, gain = term.constant / math.sqrt(mean_slope), term.gain
    if gain is None:
        array = np.full(columns, constant, np.float32)
        gain = Given.view(array, array)
    elif not math.isclose(constant, 1, rel_tol=1e-6):
        return None
    call = RmsNorm(x=term.x, gain=gain, epsilon=term.offset / mean_slope, dtype=y.dtype)  # type: ignore[arg-type]
    return Call(call, {"y": y.reshape(term.x.shape)}, source=node.source)
