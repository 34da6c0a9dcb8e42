"""A function as a flat list of native calls and other equations, with its reshapes taken out."""

from __future__ import annotations

import collections
import dataclasses
import math
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn


@dataclasses.dataclass(eq=False)
class Value:
    """An array that is written once."""

    shape: tuple[int, ...]
    dtype: Any
    varying: frozenset[Any]  # The mesh axes that it varies over, under shard_map.
    given: Any = None  # The array itself, if no node computes it.

    @property
    def is_literal(self) -> bool:
        return self.shape == () and not isinstance(self.given, jax.core.Tracer | None)

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)


class View(NamedTuple):
    value: Value
    shape: tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Node:
    operands: list[View]
    results: list[View]


@dataclasses.dataclass(eq=False)
class Call(Node):
    """The arguments of `Kernels.call`."""

    name: str
    attributes: dict[str, Any]
    in_place: int


@dataclasses.dataclass(eq=False)
class Equation(Node):
    source: JaxprEqn


class Use(NamedTuple):
    node: Node | None  # None for a result of the program.
    position: int


class Program(NamedTuple):
    nodes: list[Node]
    results: list[View]

    def uses(self) -> dict[Value, list[Use]]:
        """In the order of the nodes."""
        found = collections.defaultdict(list)
        for node in (*self.nodes, None):
            for position, view in enumerate(node.operands if node else self.results):
                found[view.value].append(Use(node, position))
        return found
