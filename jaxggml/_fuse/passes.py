"""The rewrites that turn a program into steps for one platform's kernels, in their order."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax

from jaxggml._core.native import Target
from jaxggml._core.plan.steps import Value, View
from jaxggml._fuse import merges, reader, recurrent, routes, schedule
from jaxggml._fuse.dots import recognize_dots
from jaxggml._fuse.elementwise import take_elementwise
from jaxggml._fuse.gates import recognize_gates
from jaxggml._fuse.norms import recognize_norms
from jaxggml._fuse.program import Call, Node, Program


def optimize(program: Program, target: Target) -> Program:
    if not any(isinstance(node, Call) for node in program.nodes):
        return program
    # Steps know nothing of meshes. Arrays are split here only if no operation is on their mesh.
    if any(map(_is_split, program.nodes)):
        return schedule.copy_what_is_still_needed(_choose_kernels(program, target))
    # These change an operation into another call of it, which any kernel or plain JAX computes.
    for rewrite in (
        recognize_dots,
        recognize_norms,
        merges.merge_result_casts,
        merges.merge_operand_casts,
        merges.merge_biases,
        recognize_gates,
        merges.merge_result_casts,
    ):
        program = rewrite(program)
    program = _choose_kernels(program, target)
    # These need to know the kernels.
    for rewrite in (
        merges.match_methods,
        merges.merge_norms,
        merges.merge_value_norms,
        recurrent.merge_head_norms,
        recurrent.merge_gates,
        recurrent.merge_silus,
        recurrent.merge_norm_gates,
        merges.merge_residuals,
        merges.merge_outer_residuals,
        merges.merge_factors,
        routes.merge_masks,
        routes.merge_shared_sigmoids,
        merges.merge_result_casts,
        merges.narrow_for_tensor_cores,
        recurrent.merge_splits,
        merges.merge_slices,
    ):
        program = rewrite(program)
    program = schedule.share_launches(take_elementwise(program, target), target)
    return schedule.copy_what_is_still_needed(program)


def _is_split(node: Node) -> bool:
    atoms: list[Any] = [*node.source.invars, *node.source.outvars]
    return any(any(atom.aval.sharding.spec) for atom in atoms)


def _choose_kernels(program: Program, target: Target) -> Program:
    """A step that no kernel takes gives way to its form in JAX, which may have other steps."""
    nodes: list[Node] = []
    renamed: dict[Value, Value] = {}
    forms: dict[Any, Any] = {}  # Layers of the same shapes are traced once.

    def current(view: View) -> View:
        return View(renamed.get(view.value, view.value), view.shape)

    def add(node: Node) -> None:
        if not isinstance(node, Call):
            return nodes.append(
                dataclasses.replace(node, operands=list(map(current, node.operands)))
            )
        call = jax.tree.map(current, node.call) if renamed else node.call
        if (chosen := call.kernel_call(target)) is not None:
            return nodes.append(dataclasses.replace(node, call=chosen))
        views, tree = jax.tree.flatten(call)
        key = tree, node.source.outvars[0].aval, *((view.shape, view.dtype) for view in views)
        if key not in forms:
            forms[key] = reader.traced(
                node.source, lambda *xs: jax.tree.unflatten(tree, xs).in_jax(target), views
            )
        inner: list[Node] = []
        results = reader.read_into(inner, forms[key], views)
        for each in inner:
            add(each)
        renamed.update(
            {old.value: current(new).value for old, new in zip(node.results, results, strict=True)}
        )

    for node in program.nodes:
        add(node)
    return Program.of(nodes, list(map(current, program.results)))
