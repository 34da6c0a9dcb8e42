"""Merges casts, biases, norms, sums and slices into the steps beside them.

What a step can take in follows from its declaration: an attribute `dtype`, or an operand named `w`,
`gain` or `residual`.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxggml._core import dispatch
from jaxggml._core.fields import Kind
from jaxggml._core.plan.steps import View
from jaxggml._core.stack import is_kernel_float
from jaxggml._fuse.program import Call, Equation, Node, Program, step_of
from jaxggml._ops.fp8_matmul.operation import Fp8Matmul
from jaxggml._ops.mul_mat.operation import MulMat
from jaxggml._ops.products.base import Product
from jaxggml._ops.rms_norm.operation import RmsNorm
from jaxggml._ops.rope_store.operation import RopeStore

_BUFFER_ALIGNMENT = 16


def equations(program: Program, name: str) -> Iterator[Equation]:
    return (node for node in program.nodes if isinstance(node, Equation) and node.name == name)


def steps(program: Program, declaration: type = object) -> Iterator[Call]:
    return (step for node in program.nodes if (step := step_of(node, declaration)))


def _readers(program: Program, name: str) -> set[Call]:
    """The steps that read the result of such an equation."""
    users = (program.users[node.results[0].value] for node in equations(program, name))
    return {user for own in users for user in own if isinstance(user, Call)}


def giving(step: Call, result: View, **changes: Any) -> list[Node]:
    """`step`, changed so that it computes `result` in place of its first."""
    name, own = next(iter(step.named_results.items()))
    call = step.call.replace(dtype=result.dtype, **changes)
    return [Call(call, step.named_results | {name: result.reshape(own.shape)}, source=step.source)]


def changed(step: Call, call: Any) -> list[Node]:
    return [dataclasses.replace(step, call=call)]


def _sole_step(view: View, program: Program) -> Call | None:
    """The step that computes `view` for one reader and nothing else, in a float type of choice."""
    step = program.sole_use(view)
    return step if step and len(step.results) == 1 and "dtype" in step.call.attributes else None


def _has_result_type(step: Call) -> bool:
    """Whether `dtype` is the type of its first result, and of no other."""
    others = [step.call.results[name] for name in step.named_results][1:]
    return "dtype" in step.call.attributes and all(result.updates for result in others)


def merge_result_casts(program: Program) -> Program:
    changes: dict[Node, list[Node]] = {}
    for cast in equations(program, "convert_element_type"):
        (y,), (result,) = cast.operands, cast.results
        step = program.sole_use(y)
        is_first = step is not None and step.results[0].value is y.value
        if step and is_first and _has_result_type(step) and is_kernel_float(result.dtype):
            changes |= {step: giving(step, result), cast: []}
    return program.replacing(changes)


def merge_operand_casts(program: Program) -> Program:
    """A kernel widens its operands itself."""
    changes = {}
    for step in _readers(program, "convert_element_type"):
        if "dtype" in step.call.attributes and step.call.widens_operands:
            read = ((n, own, x) for n, own, x in step.call.given() if n not in step.call.updated())
            floats = ((name, view) for name, own, view in read if own.kind is Kind.FLOATS)
            sources = {name: program.before_casts(view, exact=True) for name, view in floats}
            changes[step] = changed(step, step.call.replace(**sources))
    return program.replacing(changes)


def merge_biases(program: Program) -> Program:
    changes = {}
    for total in equations(program, "add"):
        for y, term in (total.operands, total.operands[::-1]):
            step = _sole_step(y, program)
            if not (step and isinstance(step.call, MulMat) and y.shape == total.results[0].shape):
                continue
            w, rows = step.call.w, step.call.w.shape[1]
            bias = program.row_vector(term, rows)
            if bias is None or w.shape[0] != 1 or w.bias or step.call.gate:
                continue
            # For one token, a skip connection has a bias's shape too, but is better as a residual.
            is_stream = bias.value in program.after_steps or len(program.users[bias.value]) > 1
            if y.size > rows or not is_stream:
                w = dataclasses.replace(w, bias=bias.reshape((1, rows)))  # type: ignore[arg-type]
                changes[total] = giving(step, total.results[0], w=w)
    return program.replacing(changes)


def match_methods(program: Program) -> Program:
    """Products of one input can share a launch only if the same kernel takes them."""
    readers = collections.defaultdict(list)
    for step in (*steps(program, MulMat), *steps(program, Fp8Matmul)):
        readers[step.call.x].append(step)
    changes = {}
    for group in readers.values():
        others = [step.call for step in group]
        for step in group:
            if dispatch.follows_to_gemm(step.call, others):
                changes[step] = changed(step, step.call.by(dispatch.Method.EIGHT_BITS))
            elif dispatch.follows_to_tensor_cores(step.call, others):
                changes[step] = changed(step, step.call.by(dispatch.Method.TENSOR_CORES))
    return program.replacing(changes)


def norm_before(x: View | None, program: Program) -> Any:
    """The `rms_norm` that gives the rows of `x`, with its own input in their shape, or None."""
    step = x and step_of(program.makers.get(x.value), RmsNorm)
    if not (x and step) or step.call.x.shape[-1] != x.shape[-1]:
        return None
    return step.call.replace(x=step.call.x.reshape(x.shape))


def merge_norms(program: Program) -> Program:
    """A product that normalizes its own activations does not wait for a kernel that does."""
    changes = {}
    for step in steps(program, Product):
        product: Any = step.call
        if dispatch.absorbs_norm(product) and (norm := norm_before(product.x, program)):
            merged = product.replace(x=norm.x, gain=norm.gain, epsilon=norm.epsilon)
            changes[step] = changed(step, merged)
    return program.replacing(changes)


def merge_value_norms(program: Program) -> Program:
    """A `rope_store` normalizes its values, if their epsilon is that of its other norms."""
    changes = {}
    for step in steps(program, RopeStore):
        store: Any = step.call
        norm, is_free = norm_before(store.v, program), store.q_norm is None and store.k_norm is None
        if norm and norm.gain.dtype == jnp.float32 and (is_free or store.epsilon == norm.epsilon):
            merged = store.replace(v=norm.x, v_norm=norm.gain, epsilon=norm.epsilon)
            changes[step] = changed(step, merged)
    return program.replacing(changes)


def merge_residuals(program: Program) -> Program:
    """In `residual + factor * y`, the step that computes `y` takes the place of the sum."""
    changes = {}
    for total in equations(program, "add"):
        if total.operands[0].shape != total.operands[1].shape:
            continue
        # Of two steps, the later one adds the result of the earlier.
        for residual, update in (total.operands[::-1], total.operands):
            factor, y = _as_multiple(update, program)
            step = _sole_step(y, program)
            if step and "residual" in step.call.operands:
                addend = program.before_casts(residual, exact=True).reshape(step.results[0].shape)
                changes[total] = giving(step, total.results[0], residual=addend, factor=factor)
    return program.replacing(changes)


def merge_outer_residuals(program: Program) -> Program:
    """In `residual + factor * (a + b)`, where b's step has taken in a, a's takes in the residual.

    So a product with an adapter needs no step of its own for a skip connection.
    """
    changes: dict[Node, list[Node]] = {}
    for total in equations(program, "add"):
        for residual, update in (total.operands, total.operands[::-1]):
            factor, y = _as_multiple(update, program)
            second: Any = _sole_step(y, program)
            inner: Any = getattr(second and second.call, "residual", None)
            first: Any = inner and _sole_step(inner, program)
            if not first or getattr(first.call, "residual", True) or residual.shape != update.shape:
                continue
            if inner.dtype != total.results[0].dtype:
                continue
            addend = program.before_casts(residual, exact=True).reshape(first.results[0].shape)
            changes[first] = []  # The residual may not exist before the sum's place.
            changes[total] = [
                *changed(first, first.call.replace(residual=addend, factor=factor)),
                *giving(second, total.results[0], factor=factor * second.call.factor),
            ]
            changes[second] = []
            break
    return program.replacing(changes)


def merge_factors(program: Program) -> Program:
    """In `factor * y`, the matvec that computes `y` takes the place of the product."""
    changes = {}
    for scaling in equations(program, "mul"):
        (result,) = scaling.results
        factor, y = _as_multiple(result, program)
        step = _sole_step(y, program) if y is not result else None
        if step and isinstance(step.call, MulMat) and dispatch.absorbs_factor(step.call):
            changes[scaling] = giving(step, result, factor=factor)
    return program.replacing(changes)


def _as_multiple(view: View, program: Program) -> tuple[float, View]:
    scaling = program.equation(view, "mul")
    if scaling and len(program.users[view.value]) == 1:
        for factor, other in (scaling.operands, scaling.operands[::-1]):
            number = program.constant(factor)
            if number is not None and (other.size, other.dtype) == (view.size, view.dtype):
                return float(number), other
    return 1.0, view


def narrow_for_tensor_cores(program: Program) -> Program:
    """What only the tensor cores read is stored in bfloat16, to which they would round it."""

    def is_rounded_by(user: Node | None, view: View) -> bool:
        if not (
            isinstance(user, Call) and isinstance(user.call, Product) and user.call.tensor_cores
        ):
            return False
        reads = [name for name, each in user.named_operands() if each.value is view.value]
        is_plain = user.call.gain is None and user.call.operands["x"].kind is Kind.FLOATS
        return reads == ["x"] and is_plain and not user.call.exact

    for step in steps(program):
        y = step.results[0]
        has_choice = "dtype" in step.call.attributes
        is_rounded = all(is_rounded_by(user, y) for user in program.users[y.value])
        if has_choice and is_rounded and y.dtype == jnp.float32 and program.users[y.value]:
            y.value.dtype = jnp.dtype(jnp.bfloat16)
    return program


def merge_slices(program: Program) -> Program:
    """A step reads a contiguous slice, such as one layer of a stack, where it lies."""

    def in_place(view: View) -> View:
        piece = program.equation(view, "slice")
        if piece is None or (start := _contiguous_start(piece)) is None:
            return view
        whole = in_place(piece.operands[0])
        start += whole.start
        is_aligned = start * view.dtype.itemsize % _BUFFER_ALIGNMENT == 0
        return View(whole.value, view.shape, start) if is_aligned else view

    changes = {}
    for step in _readers(program, "slice"):
        read = {n: own for n, _, own in step.call.given() if n not in step.call.updated()}
        changes[step] = changed(step, step.call.replace(**jax.tree.map(in_place, read)))
    return program.replacing(changes)


def _contiguous_start(piece: Equation) -> int | None:
    whole, part = piece.operands[0].shape, piece.results[0].shape
    first = next((axis for axis, size in enumerate(part) if size != 1), len(part))
    if set(piece.params["strides"] or [1]) != {1} or part[first + 1 :] != whole[first + 1 :]:
        return None
    return sum(
        i * math.prod(whole[axis + 1 :]) for axis, i in enumerate(piece.params["start_indices"])
    )
