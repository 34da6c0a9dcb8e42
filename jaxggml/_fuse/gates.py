"""Recognizes a GLU of two products that is written in `jax.numpy`, such as `silu(g) * u`.

An expression is multiplied out, so that the order of its factors does not matter, and is then
compared with the known GLUs, which are read the same way.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxggml._core.plan.steps import Value, View
from jaxggml._core.stack import is_kernel_float
from jaxggml._fuse import reader
from jaxggml._fuse.program import Call, Equation, Node, Program
from jaxggml._ops.mul_mat.operation import MulMat
from jaxggml._ops.mul_mat_id.operation import MulMatId
from jaxggml._ops.products.glu import KINDS, Glu

# For each product of named factors, its coefficient.
Polynomial = dict[tuple[str, ...], float]

_FUNCTIONS = ("logistic", "tanh", "erf", "erfc", "exp", "max")
_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "square", "integer_pow", "convert_element_type")
_MOST_EQUATIONS = 20
_MOST_TERMS = 8

# Beside the forms in glu.py.
_SPELLINGS: list[tuple[str, Callable[[jax.Array], jax.Array]]] = [
    ("swiglu", lambda g: g / (1 + jnp.exp(-g))),
    ("geglu_erf", lambda g: 0.5 * g * (1 + jax.lax.erf(g / math.sqrt(2)))),
]


def recognize_gates(program: Program) -> Program:
    changes: dict[Node, list[Node]] = {}
    for node in program.nodes:
        is_product = isinstance(node, Equation) and node.name in ("mul", "div")
        if is_product and (gated := _as_gated(node, program)):
            changes[node] = [gated]
    return program.replacing(changes)


def _as_gated(root: Node, program: Program) -> Call | None:
    (y,), inside, leaves = root.results, set[Node | None](), list[Node]()
    if not _gather(y, y.size, program, inside, leaves) or len(leaves) != 2:
        return None
    # If anything else needed a part of the expression, the products would run twice.
    parts = (view.value for node in {*inside, *leaves} - {root} if node for view in node.results)
    if any(user not in inside for value in parts for user in program.users[value]):
        return None
    for gate, up in itertools.permutations(leaves):
        if not (isinstance(gate, Call) and isinstance(up, Call) and _are_alike(gate, up)):
            return None
        names = {gate.results[0].value: "gate", up.results[0].value: "up"}
        if glu := _known().get(_text(_expand(y, names, program))):
            call = up.call.replace(gate=gate.call.w, glu=glu, dtype=y.dtype)
            return Call(call, {"y": y.reshape(up.results[0].shape)}, source=root.source)
    return None


def _gather(
    view: View, size: int, program: Program, inside: set[Node | None], leaves: list[Node]
) -> bool:
    """Collects an expression's equations and the steps that it reads, if it can be a GLU."""
    node = program.makers.get(view.value)
    if program.constant(view) is not None or node in inside or node in leaves:
        return True
    if view.size != size or not is_kernel_float(view.dtype) or len(inside) > _MOST_EQUATIONS:
        return False
    if isinstance(node, Call):
        leaves.append(node)
        return True
    if not isinstance(node, Equation) or node.name not in (*_FUNCTIONS, *_ARITHMETIC):
        return False
    inside.add(node)
    return all(_gather(operand, size, program, inside, leaves) for operand in node.operands)


def _are_alike(gate: Call, up: Call) -> bool:
    """Whether they are products without gates, which differ only in their weights."""

    def traits(step: Call) -> tuple[object, ...]:
        call = step.call
        return type(call), call.x, getattr(call, "ids", None), call.w.shape, call.exact

    are_plain = all(isinstance(s.call, MulMat | MulMatId) and not s.call.gate for s in (gate, up))
    return are_plain and traits(gate) == traits(up)


def _expand(view: View, names: dict[Value, str], program: Program) -> Polynomial:
    @functools.cache
    def expand(view: View) -> Polynomial:
        if (number := program.constant(view)) is not None:
            return {(): float(number)}
        if view.value in names:
            return {(names[view.value],): 1.0}
        node = program.makers[view.value]
        assert isinstance(node, Equation)
        result = _combine(node, list(map(expand, node.operands)))
        return result if len(result) <= _MOST_TERMS else {("unknown",): 1.0}

    return expand(view)


def _combine(node: Equation, operands: list[Polynomial]) -> Polynomial:
    first, last = operands[0], operands[-1]
    match node.name:
        case "convert_element_type":
            return first
        case "neg":
            return _product(first, {(): -1.0})
        case "add" | "sub":
            sign = 1 if node.name == "add" else -1
            return {key: first.get(key, 0) + sign * last.get(key, 0) for key in first | last}
        case "mul" | "square":
            return _product(first, last)
        case "integer_pow" if node.params["y"] in (2, 3):
            return functools.reduce(_product, [first] * node.params["y"])
        case "div":
            is_number = list(last) == [()] and last[()] != 0
            return _product(
                first, {(): 1 / last[()]} if is_number else {(f"1/({_text(last)})",): 1.0}
            )
        case _:
            return {(f"{node.name}({', '.join(sorted(map(_text, operands)))})",): 1.0}


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = collections.defaultdict(float)
    for (left, x), (right, y) in itertools.product(a.items(), b.items()):
        product[tuple(sorted(left + right))] += x * y
    return dict(product)


def _text(polynomial: Polynomial) -> str:
    return " + ".join(" ".join([f"{c:.5g}", *factors]) for factors, c in sorted(polynomial.items()))


@functools.cache
def _known() -> dict[str, Glu]:
    """In each float type, since that rounds the constants."""
    plain = [
        Glu(KINDS.index(kind)) for kind in ("reglu", "geglu", "swiglu", "geglu_erf", "geglu_quick")
    ]
    forms: list[tuple[Glu, Callable[..., jax.Array]]] = [(glu, glu.__call__) for glu in plain]
    for kind, activation in _SPELLINGS:
        forms.append((Glu(KINDS.index(kind)), lambda gate, up, f=activation: f(gate) * up))
    known = {}
    for (glu, form), dtype in itertools.product(forms, ("float32", "bfloat16", "float16")):
        gate, up = (View.new(jax.ShapeDtypeStruct((2,), dtype)) for _ in range(2))
        body = jax.make_jaxpr(lambda g, u, form=form: form(g, u))(
            *[jax.ShapeDtypeStruct((2,), dtype)] * 2
        )
        nodes: list[Node] = []
        (y,) = reader.read_into(nodes, body, [gate, up])
        known[_text(_expand(y, {gate.value: "gate", up.value: "up"}, Program(nodes, [y])))] = glu
    return known
