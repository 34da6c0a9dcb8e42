"""Evaluates a program's nodes as JAX, with each run of steps as one native call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util

from jaxggml._core.jaxprs import bind, context_of
from jaxggml._core.native import Target
from jaxggml._core.plan.plan import Launch, Plan
from jaxggml._core.plan.steps import Sharing, Value, View
from jaxggml._fuse.program import Call, Copy, Equation, Given, Node, Program
from jaxggml._fuse.schedule import Run


class Arrays:
    """The array that each value stands for."""

    def __init__(self, changes_to: Callable[[Equation], dict[str, Any]] = lambda node: {}) -> None:
        """`changes_to` gives any new parameters for an equation."""
        self.known: dict[Value, Any] = {}
        self._changes_to = changes_to

    def of(self, value: Value) -> Any:
        return (
            value.array
            if isinstance(value, Given) and value not in self.known
            else self.known[value]
        )

    def typed(self, view: View, aval: Any = None) -> Any:
        array = self.of(view.value)
        # Under shard_map, neither a constant nor an FFI call's result knows that it varies.
        if aval and (
            axes := aval.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
        ):
            array = jax.lax.pcast(array, tuple(axes), to="varying")
        return array if np.shape(array) == view.shape else jax.lax.reshape(array, view.shape)

    def keep(self, views: Sequence[View], arrays: Sequence[Any]) -> None:
        self.known.update(zip((view.value for view in views), arrays, strict=True))

    def evaluate(self, node: Node) -> None:
        """For a node that is no part of a run. A step must still have its equation's operands."""
        if isinstance(node, Copy):
            return self.keep(node.results, [self.typed(node.operands[0])])
        source = node.source
        pairs = zip(node.operands, source.invars, strict=True)
        changes = self._changes_to(node) if isinstance(node, Equation) else {}
        with context_of(source):
            operands = [self.typed(view, atom.aval) for view, atom in pairs]
            self.keep(node.results, bind(source, operands, **changes))

    def launch(self, run: Run, program: Program, target: Target, launch: Launch) -> None:
        members = set(run.nodes)
        first, *others = (node for node in run.nodes if isinstance(node, Call))
        plan = Plan(
            [dataclasses.replace(first, sharing=Sharing.NONE), *others],
            lambda value: any(user not in members for user in program.users.get(value, ())),
            target,
            lambda: _describe(run.ended_by),
        )
        results = launch(
            plan, [self.typed(View(value, value.shape)) for value in plan.memory.operands]
        )
        self.known.update({value: results[i] for value, i in plan.memory.kept.items()})


def _describe(cause: Node | None) -> str:
    if cause is None:
        return "the end of the function"
    # What jax.numpy's own functions bind has no place in the user's code, but their call has.
    equations = cause.source, *getattr(cause, "callers", ())
    place = next(filter(None, (source_info_util.summarize(e.source_info) for e in equations)), "")
    if isinstance(cause, Copy):
        what = "a copy of an array that is overwritten and still needed"
    else:
        types = ", ".join(f"{view.dtype}{list(view.shape)}" for view in cause.results[:1])
        what = f"{cause.source.primitive.name} to {types}"
    return f"{what}, at {place}" if place else what
