"""Turns the elementwise JAX between two steps into steps too, so that their run goes on."""

from __future__ import annotations

import math

from jaxggml._core import dispatch
from jaxggml._core.native import Target
from jaxggml._core.plan.steps import Value
from jaxggml._fuse.elementwise import updates
from jaxggml._fuse.elementwise.compiler import compile_step
from jaxggml._fuse.elementwise.instructions import LAYOUTS, REDUCTIONS, is_supported
from jaxggml._fuse.program import Call, Equation, Node, Program


def take_elementwise(program: Program, target: Target) -> Program:
    """What precedes or follows all steps stays with XLA, which fuses it with its neighbours."""
    supported = {node for node in program.nodes if _can_take(node, program, target)}
    after = _linked(program.nodes, supported, forwards=True)
    taken = after & _linked(program.nodes[::-1], supported, forwards=False)
    # These values must be in memory. The others are computed again wherever they are needed.
    stored = {view.value for view in program.results}

    def inlined(value: Value) -> Equation | None:
        node = program.makers.get(value)
        if not isinstance(node, Equation) or node.name in (*REDUCTIONS, *updates.NAMES):
            return None
        is_free = node.name in (*LAYOUTS, "convert_element_type") and is_supported(node)
        if node in taken:
            return node if value not in stored or node.name in LAYOUTS else None
        return node if is_free and node.name != "concatenate" else None

    stored.update(
        v.value for node in program.nodes if isinstance(node, Call) for v in node.operands
    )
    changes: dict[Node, list[Node]] = {}
    for node in reversed(program.nodes):
        if not any(view.value in stored for view in node.results):
            continue
        if isinstance(node, Equation) and node in taken and (new := compile_step(node, inlined)):
            changes[node] = new
        stored.update(view.value for each in changes.get(node, [node]) for view in each.operands)
    return program.replacing(changes)


def _can_take(node: Node, program: Program, target: Target) -> bool:
    if not isinstance(node, Equation):
        return False
    if node.name in updates.NAMES:
        written = updates.written(node, program)
        return written is not None and dispatch.takes_elementwise(target, written.size)
    if not is_supported(node):
        return False
    looped = node.operands[0] if node.name in REDUCTIONS else node.results[0]
    return dispatch.takes_elementwise(target, math.prod(looped.shape))


def _linked(nodes: list[Node], supported: set[Node], *, forwards: bool) -> set[Node]:
    """The supported equations that a path of such equations leads to from a step, or else back."""
    reached: set[Value] = set()
    linked = set()
    for node in nodes:
        near, far = (node.operands, node.results) if forwards else (node.results, node.operands)
        if node in supported and any(view.value in reached for view in near):
            linked.add(node)
        if isinstance(node, Call) or node in linked:
            reached.update(view.value for view in far)
    return linked
