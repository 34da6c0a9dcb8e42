"""Orders a program's nodes, and divides them into runs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxggml._core import dispatch
from jaxggml._core.native import Target
from jaxggml._core.plan.steps import Sharing, Value, View
from jaxggml._fuse import continuations
from jaxggml._fuse.program import Call, Copy, Node, Program, step_of
from jaxggml._ops.elementwise.operation import Elementwise
from jaxggml._ops.fp8_matmul.operation import Fp8Matmul
from jaxggml._ops.low_rank.operation import LowRank
from jaxggml._ops.mul_mat.operation import MulMat

# How many nodes ahead a product looks for others to share its launch.
_REACH = 24
# XLA's work on a run's results waits until a step needs it, unless that keeps more memory in use.
_MOST_HELD_BYTES = 1 << 20


def share_launches(program: Program, target: Target) -> Program:
    """Brings together the steps that can share a launch, and marks them."""
    later = program.after_steps
    first = [node for node in program.nodes if node.results[0].value not in later]
    rest = [node for node in program.nodes if node.results[0].value in later]
    for product in (MulMat, Fp8Matmul):
        rest = list(_joined(rest, product, functools.partial(dispatch.share_a_launch, target)))
    rest = list(_elementwise_joined(_joined(rest, LowRank, LowRank.share_a_launch)))
    program = Program([*first, *rest], program.results)
    return continuations.mark(program, target)


def _reads(node: Node, values: set[Value] | dict[Value, int]) -> bool:
    return any(view.value in values for view in node.operands)


def _launch(steps: list[Call]) -> list[Node]:
    return [
        dataclasses.replace(step, sharing=Sharing.JOINS if i else Sharing.NONE)
        for i, step in enumerate(steps)
    ]


def _joined(
    nodes: list[Node], declaration: type, can_share: Callable[[list[Any]], bool]
) -> Iterator[Node]:
    moved: set[Node] = set()
    for i, node in enumerate(nodes):
        if node in moved:
            continue
        if not (first := step_of(node, declaration)):
            yield node
            continue
        group, unready = [first], {view.value for view in node.results}
        for other in nodes[i + 1 : i + _REACH]:
            product = step_of(other, declaration)
            if product and product not in moved and not _reads(product, unready):
                calls = [step.call for step in (*group, product)]
                group += [product] if can_share(calls) else []
            unready.update(view.value for view in other.results)
        moved.update(group)
        yield from _launch(group)


def _elementwise_joined(nodes: Iterator[Node]) -> Iterator[Node]:
    """Each elementwise step waits until it is needed, for others to join it."""
    launches: list[list[Call]] = []
    launch_of: dict[Value, int] = {}
    read: set[Value] = set()
    for node in nodes:
        if step := step_of(node, Elementwise):
            position = (
                max((launch_of.get(view.value, -1) for view in node.operands), default=-1) + 1
            )
            launches += [[] for _ in range(position + 1 - len(launches))]
            launches[position].append(step)
            launch_of[node.results[0].value] = position
            read.update(view.value for view in node.operands)
            continue
        overwritten = node.updates().values() if isinstance(node, Call) and read else ()
        if _reads(node, launch_of) or any(view.value in read for view in overwritten):
            yield from itertools.chain(*map(_launch, launches))
            launches, launch_of, read = [], {}, set()
        yield node
    yield from itertools.chain(*map(_launch, launches))


def copy_what_is_still_needed(program: Program) -> Program:
    """XLA copies an array that is overwritten and still needed, but only before a call."""
    counted = itertools.accumulate(not (isinstance(n, Call) and n.sharing) for n in program.nodes)
    launch_of = dict(zip(program.nodes, counted, strict=True))

    def is_needed(old: Value, step: Call) -> bool:
        others = list(program.users[old])
        others.remove(step)
        if any(user is None or launch_of[user] >= launch_of[step] for user in others):
            return True
        # XLA's own work may be put off until the run has ended.
        return old in program.after_steps and not all(isinstance(user, Call) for user in others)

    changes: dict[Node, list[Node]] = {}
    for step in (node for node in program.nodes if isinstance(node, Call)):
        copies, call = list[Node](), step.call
        for name in sorted(call.updated()):
            table = getattr(call, name)
            old = getattr(table, "data", table)
            if old is not None and is_needed(old.value, step):
                new = View.new(old)
                copies.append(Copy([old], [new], step.source))
                call = call.replace(
                    **{name: new if old is table else dataclasses.replace(table, data=new)}
                )
        if copies:
            changes[step] = [*copies, dataclasses.replace(step, call=call)]
    return program.replacing(changes)


class Run(NamedTuple):
    nodes: list[Node]
    ended_by: Node | None  # The node that needed its results before any more could join it.


def in_runs(program: Program, is_inside: Callable[[Node], bool]) -> Iterator[Node | Run]:
    """The nodes in an order in which they can be evaluated, with those inside in few runs."""
    run: list[Node] = []
    put_off: list[Node] = []
    pending: set[Value] = set()  # The results of both lists.
    causes: dict[Value, Node] = {}  # For those of the second, which node first read the run's.

    def end(cause: Node | None) -> Iterator[Node | Run]:
        if run:
            yield from (Run(run.copy(), cause), *put_off)
        for each in (run, put_off, pending, causes):
            each.clear()

    for node in program.nodes:
        cause = next((causes[view.value] for view in node.operands if view.value in causes), None)
        held = sum(view.value.nbytes for view in node.operands if view.value in pending)
        if is_inside(node):
            if cause:
                yield from end(cause)
            run.append(node)
        elif not _reads(node, pending):
            yield node
            continue
        elif held > _MOST_HELD_BYTES:
            yield from end(cause or node)
            yield node
            continue
        else:
            put_off.append(node)
            causes.update({view.value: cause or node for view in node.results})
        pending.update(view.value for view in node.results)
    yield from end(None)
