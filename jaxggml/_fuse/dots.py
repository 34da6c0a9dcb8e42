"""Recognizes `x @ w.T` with float weights, such as a router's, as `mul_mat`."""

from __future__ import annotations

from jaxggml._core import dispatch
from jaxggml._core.plan.steps import View
from jaxggml._core.stack import Stack, is_kernel_float
from jaxggml._fuse.program import Call, Equation, Node, Program
from jaxggml._ops.mul_mat.operation import MulMat


def recognize_dots(program: Program) -> Program:
    changes: dict[Node, list[Node]] = {}
    for node in program.nodes:
        if isinstance(node, Equation) and (product := _as_product(node, program)):
            changes[node] = [product]
    return program.replacing(changes)


def _as_product(dot: Equation, program: Program) -> Call | None:
    if dot.name != "dot_general":
        return None
    (x, w), (y,) = dot.operands, dot.results
    (left, right), (batch, _) = dot.params["dimension_numbers"]
    is_matrix = not batch and len(w.shape) == 2 and tuple(left) == (len(x.shape) - 1,)
    if not (is_matrix and all(is_kernel_float(a.dtype) and a.size for a in (x, w, y))):
        return None
    matrix = _by_rows(w, right[0], program)
    tokens = x.size // x.shape[-1]
    if matrix is None or not dispatch.takes_float_dot(tokens):
        return None
    # Nothing is rounded, so the result is at least as precise as the dot's own.
    call = MulMat(
        w=Stack.of(matrix.reshape((1, *matrix.shape))),  # type: ignore[arg-type]
        x=x.reshape((1, tokens, x.shape[-1])),  # type: ignore[arg-type]
        exact=True,
        dtype=y.dtype,
    )
    return Call(call, {"y": y.reshape((1, tokens, y.shape[-1]))}, source=dot.source)


def _by_rows(w: View, summed: int, program: Program) -> View | None:
    """The matrix as `[N, K]`, if it is stored that way."""
    w = program.before_casts(w, exact=True)
    if summed == 1:
        return w
    transpose = program.equation(w, "transpose")
    if transpose is None or transpose.results[0].shape != w.shape:
        return None
    return program.before_casts(transpose.operands[0], exact=True)
