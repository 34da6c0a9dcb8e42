"""Merges what surrounds a delta net into its steps: SiLUs, slices, norms and gates."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxggml._core.plan.steps import Value, View
from jaxggml._core.stack import is_kernel_float
from jaxggml._fuse import reader
from jaxggml._fuse.merges import changed, equations, giving, norm_before, steps
from jaxggml._fuse.program import Equation, Node, Program, step_of
from jaxggml._ops.gated_delta_net.operation import GatedDeltaNet
from jaxggml._ops.rms_norm.operation import RmsNorm
from jaxggml._ops.ssm_conv.operation import SsmConv


def merge_silus(program: Program) -> Program:
    """In `silu(y)`, the convolution that computes `y` applies it."""
    changes: dict[Node, list[Node]] = {}
    for product in equations(program, "mul"):
        (result,) = product.results
        if (y := _silu_operand(result, program)) is None:
            continue
        step = step_of(program.makers.get(y.value), SsmConv)
        if step and y.value is step.results[0].value and _only_for(y, result, program):
            changes |= {step: giving(step, result, silu=True), product: []}
    return program.replacing(changes)


def merge_norm_gates(program: Program) -> Program:
    """In `y * silu(z)`, the norm that computes `y` takes the place of the product."""
    changes = {}
    for product in equations(program, "mul"):
        (result,) = product.results
        for y, other in (product.operands, product.operands[::-1]):
            step, z = step_of(program.sole_use(y), RmsNorm), _silu_operand(other, program)
            if step and z is not None and y.size == z.size == result.size:
                changes[product] = giving(step, result, gate=z.reshape(step.results[0].shape))
    return program.replacing(changes)


def _silu_operand(view: View, program: Program) -> View | None:
    """The `x` for which `view` is `x * sigmoid(x)`."""
    product = program.equation(view, "mul")
    for x, other in (product.operands, product.operands[::-1]) if product else ():
        sigmoid = program.equation(other, "logistic")
        if sigmoid and sigmoid.operands[0].value is x.value and x.size == other.size == view.size:
            return program.before_casts(x, exact=True)
    return None


def _only_for(x: View, silu: View, program: Program) -> bool:
    """Whether nothing needs `x` but the equations that make its SiLU."""

    def is_part(user: Node | None) -> bool:
        if not isinstance(user, Equation):
            return False
        if user.name in ("convert_element_type", "logistic"):
            return _only_for(user.results[0], silu, program)
        return user.results[0].value is silu.value

    return all(map(is_part, program.users[x.value]))


def merge_head_norms(program: Program) -> Program:
    changes = {}
    for step in steps(program, GatedDeltaNet):
        merged: dict[str, Any] = {}
        for name in ("q", "k"):
            if norm := norm_before(getattr(step.call, name), program):
                merged |= {name: norm.x, f"{name}_gain": norm.gain, f"{name}_epsilon": norm.epsilon}
        changes[step] = changed(step, step.call.replace(**merged))
    return program.replacing(changes)


def merge_gates(program: Program) -> Program:
    """A delta net computes `g = gain * softplus(a)` and `beta = sigmoid(b)` itself."""
    changes = {}
    for step in steps(program, GatedDeltaNet):
        g, beta, merged = step.call.g, step.call.beta, dict[str, Any]()
        product = program.equation(g, "mul")
        for factor, other in (product.operands, product.operands[::-1]) if product else ():
            gain = program.row_vector(factor, g.shape[-1])
            a = _argument(jax.nn.softplus, other, program)
            if gain is not None and a is not None and a.size == g.size:
                merged |= {"g": a.reshape(g.shape), "g_gain": gain}
        if (b := _argument(jax.nn.sigmoid, beta, program)) is not None:
            merged |= {"beta": b.reshape(beta.shape), "beta_is_logit": True}
        changes[step] = changed(step, step.call.replace(**merged))
    return program.replacing(changes)


def _argument(function: Callable[[Any], Any], view: View, program: Program) -> View | None:
    """The `x` for which `view` has the very equations of an elementwise `function(x)`."""
    (known, x), found = _equations_of(function), dict[Value, View]()

    def matches(wanted: View, own: View) -> bool:
        if (number := known.constant(wanted)) is not None:
            return bool(program.constant(own) == number)
        if own.size != view.size:
            return False
        if wanted.value is x.value:
            return found.setdefault(x.value, own).value is own.value
        equation = known.makers[wanted.value]
        node = program.equation(own, equation.source.primitive.name)
        return node is not None and all(map(matches, equation.operands, node.operands))

    is_match = is_kernel_float(view.dtype) and matches(known.results[0], view)
    return found[x.value] if is_match else None


@functools.cache
def _equations_of(function: Callable[[Any], Any]) -> tuple[Program, View]:
    like, nodes = jax.ShapeDtypeStruct((2,), "float32"), list[Node]()
    results = reader.read_into(nodes, jax.make_jaxpr(function)(like), [x := View.new(like)])
    return Program(nodes, results), x


def merge_splits(program: Program) -> Program:
    """A delta net reads q, k and v where they lie, if they are the three parts of the same rows."""
    changes = {}
    for step in steps(program, GatedDeltaNet):
        parts = [program.equation(x, "slice") for x in (step.call.q, step.call.k, step.call.v)]
        rows, tokens, _ = step.call.g.shape
        if (whole := _split_rows(parts, rows * tokens)) is not None:
            qkv = whole.reshape((rows, tokens, whole.shape[-1]))
            changes[step] = changed(step, step.call.replace(q=None, k=None, v=None, qkv=qkv))
    return program.replacing(changes)


def _split_rows(slices: list[Equation | None], rows: int) -> View | None:
    """The array of so many rows whose last axis these slices divide among them, in their order."""
    whole, column = slices[0] and slices[0].operands[0], 0
    for piece in slices:
        if not (piece and whole and piece.operands[0] == whole):
            return None
        (part,), strides = piece.results, set(piece.params["strides"] or [1])
        if (part.shape[:-1], piece.params["start_indices"][-1], strides) != (
            whole.shape[:-1],
            column,
            {1},
        ):
            return None
        column += part.shape[-1]
    return whole if whole and (column, column * rows) == (whole.shape[-1], whole.size) else None
