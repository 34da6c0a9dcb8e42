"""A function as a flat list of steps and other equations, with its reshapes taken out."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxggml._core.plan.steps import Step, Value, View
from jaxggml._core.stack import is_kernel_float


@dataclasses.dataclass(eq=False)
class Given(Value):
    """An argument or a constant, which no node computes."""

    array: Any

    @classmethod
    def view(cls, array: Any, like: Any) -> View:
        return View(cls(tuple(like.shape), like.dtype, array), tuple(like.shape))

    @property
    def number(self) -> Any:
        """Its value, if it is a scalar that is known already."""
        is_number = jnp.issubdtype(self.dtype, jnp.number) or self.dtype == jnp.bool_
        if self.shape != () or not is_number or isinstance(self.array, jax.core.Tracer):
            return None
        return np.asarray(self.array, self.dtype)[()]


@dataclasses.dataclass(eq=False, kw_only=True)
class Call(Step):
    """A step, and the equation whose result it gives."""

    source: JaxprEqn


@dataclasses.dataclass(eq=False)
class Equation:
    """Work for XLA."""

    operands: list[View]
    results: list[View]
    source: JaxprEqn
    callers: tuple[JaxprEqn, ...]  # The calls that it was inlined from, innermost first.

    @property
    def name(self) -> str:
        return self.source.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.source.params


@dataclasses.dataclass(eq=False)
class Copy:
    """A second name for an array that a step overwrites and others need, so that XLA copies it."""

    operands: list[View]
    results: list[View]
    source: JaxprEqn


Node = Call | Equation | Copy


def step_of(node: Node | None, declaration: type) -> Call | None:
    """The node, if it is a step of that operation."""
    return node if isinstance(node, Call) and isinstance(node.call, declaration) else None


@dataclasses.dataclass(frozen=True)
class Program:
    """Each node comes after those whose results it reads. A rewrite makes a new program."""

    nodes: list[Node]
    results: list[View]

    @classmethod
    def of(cls, nodes: list[Node], results: list[View]) -> Program:
        """Leaves out the nodes that the results do not need."""
        needed, kept = {view.value for view in results}, []
        for node in reversed(nodes):
            if any(view.value in needed for view in node.results):
                needed.update(view.value for view in node.operands)
                kept.append(node)
        return cls(kept[::-1], results)

    @functools.cached_property
    def users(self) -> dict[Value, list[Node | None]]:
        """In the order of the nodes, once for each use. None stands for the function's caller."""
        found = collections.defaultdict(list)
        for node in (*self.nodes, None):
            for view in self.results if node is None else node.operands:
                found[view.value].append(node)
        return found

    @functools.cached_property
    def makers(self) -> dict[Value, Node]:
        return {view.value: node for node in self.nodes for view in node.results}

    @functools.cached_property
    def after_steps(self) -> set[Value]:
        """The values that depend on a step's result."""
        return self.descendants(node for node in self.nodes if isinstance(node, Call))

    def descendants(self, ancestors: Iterable[Node]) -> set[Value]:
        found = {view.value for node in ancestors for view in node.results}
        for node in self.nodes:
            if any(view.value in found for view in node.operands):
                found.update(view.value for view in node.results)
        return found

    def replacing(self, changes: dict[Any, list[Node]]) -> Program:
        """With other nodes in place of some, and without those that nothing needs any more."""
        if not changes:
            return self
        return Program.of(
            [new for old in self.nodes for new in changes.get(old, [old])], self.results
        )

    def equation(self, view: View, *names: str) -> Equation | None:
        """The equation that computes `view`, if it has one of these primitives."""
        node = self.makers.get(view.value)
        return node if isinstance(node, Equation) and node.name in names else None

    def sole_use(self, view: View) -> Call | None:
        """The step that computes `view`, if only one node reads that, and only once."""
        node = self.makers.get(view.value)
        return node if isinstance(node, Call) and len(self.users[view.value]) == 1 else None

    def constant(self, view: View) -> Any:
        """The number that fills `view`, or None."""
        while spread := self.equation(view, "broadcast_in_dim"):
            view = spread.operands[0]
        return view.value.number if isinstance(view.value, Given) else None

    def before_casts(self, view: View, *, exact: bool) -> View:
        """The floats that `view` was cast from. With `exact`, only if that rounded nothing."""
        while cast := self.equation(view, "convert_element_type"):
            source = cast.operands[0]
            if not (is_kernel_float(source.dtype) and is_kernel_float(view.dtype)):
                break
            if exact and view.dtype != jnp.float32:
                break
            view = source.reshape(view.shape)
        return view

    def row_vector(self, view: View, columns: int) -> View | None:
        """The floats `[columns]` that `view` repeats in each of its rows, if it does."""
        if view.shape[-1:] != (columns,):
            return None
        view = self.before_casts(view, exact=False)
        if view.size > columns and (spread := self.equation(view, "broadcast_in_dim")):
            source, (shape,) = spread.operands[0], [each.shape for each in spread.results]
            last = spread.params["broadcast_dimensions"][-1:] == (len(shape) - 1,)
            return self.row_vector(source, columns) if last and shape[-1] == columns else None
        return (
            view.reshape((columns,))
            if view.size == columns and is_kernel_float(view.dtype)
            else None
        )
