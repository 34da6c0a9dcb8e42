"""Steps, and the values and views that are their operands and results."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax

from jaxggml._core.stack import DType, Stack


@dataclasses.dataclass(eq=False)
class Value:
    """An array that is written once."""

    shape: tuple[int, ...]
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class View:
    """Consecutive elements of a value, from `start` on, in any shape."""

    value: Value
    shape: tuple[int, ...]
    start: int = 0

    @classmethod
    def new(cls, like: Any) -> View:
        """All of a new value, with the shape and type of `like`."""
        return cls(Value(tuple(like.shape), like.dtype), tuple(like.shape))

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, shape: tuple[int, ...]) -> View:
        return View(self.value, tuple(shape), self.start)


class Sharing(enum.IntEnum):
    """How a step shares a launch with the step before. Neither then reuses the other's memory."""

    NONE = 0
    JOINS = 1  # They are of one operation, and do not depend on each other.
    CONTINUES = 2  # It may read the other's results, and the platform may have one kernel for both.


@dataclasses.dataclass(eq=False)
class Step:
    """One call of a kernel.

    Attributes:
        call: A `Declaration` whose operands are views.
        named_results: By their names in the declaration.
    """

    call: Any
    named_results: dict[str, View]
    sharing: Sharing = Sharing.NONE

    @functools.cached_property
    def operands(self) -> list[View]:
        return jax.tree.leaves(self.call)

    @property
    def results(self) -> list[View]:
        return [*self.named_results.values()]

    def named_operands(self) -> Iterator[tuple[str, View]]:
        """By the names that ffi/plan/reader.h looks for."""
        for name, declared, value in self.call.given():
            if isinstance(value, Stack):
                parts = {name: value.data, f"{name}_scale": value.scale, f"{name}_bias": value.bias}
                yield from ((key, part) for key, part in parts.items() if part is not None)  # type: ignore[misc]
            elif declared.many:
                yield from ((f"{name}_{i}", each) for i, each in enumerate(value))
            else:
                yield name, value

    def updates(self) -> dict[Value, View]:
        """For each result that is written in place, the operand that it overwrites."""
        operands, declared = dict(self.named_operands()), self.call.results
        return {
            view.value: operands[declared[name].updates]
            for name, view in self.named_results.items()
            if name in declared and declared[name].updates in operands
        }
