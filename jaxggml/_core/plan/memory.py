"""Places each value of a plan's steps in one of the buffers of its call.

Those buffers are the values that the steps read from outside, the values that outlive them, and
last an arena, whose bytes the other values use in turn.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp

from jaxggml._core.plan.steps import Step, Value, View

_ALIGNMENT = 256


class Memory:
    """The buffers of one call.

    Attributes:
        operands: The values to pass, with their positions.
        in_place: How many of the first results share the buffers of as many operands.
        kept: The position among the results of each value that outlives the steps.
    """

    def __init__(self, steps: Sequence[Step], outlives: Callable[[Value], bool]) -> None:
        # A result that is written in place lives in the memory of the value that it replaces.
        self._owners: dict[Value, Value] = {}
        outside: dict[Value, None] = {}
        for step in steps:
            outside.update({v.value: None for v in step.operands if v.value not in self._owners})
            updates = step.updates()
            for value in (view.value for view in step.results):
                old = updates.get(value)
                self._owners[value] = self._owner(old.value) if old else value

        overwritten = [owner for owner in dict.fromkeys(self._owners.values()) if owner in outside]
        outliving = [value for value in self._owners if outlives(value)]
        self.in_place = len(overwritten)
        self.operands = _numbered([*overwritten, *outside])
        self._results = _numbered([*overwritten, *map(self._owner, outliving)])
        self.kept = {value: self._results[self._owner(value)] for value in outliving}
        self._offsets = _arena_offsets(self._lives(steps))

    def place_of(self, view: View) -> tuple[int, int]:
        """Its buffer, numbered through the operands and the results, and its first byte there."""
        owner, start = self._owner(view.value), view.start * view.dtype.itemsize
        if view.value in self.operands:
            return self.operands[view.value], start
        result = self._results.get(owner, len(self._results))
        return len(self.operands) + result, self._offsets.get(owner, 0) + start

    def result_types(self) -> list[jax.ShapeDtypeStruct]:
        types = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in self._results]
        size = max((offset + value.nbytes for value, offset in self._offsets.items()), default=0)
        return types + [jax.ShapeDtypeStruct((size,), jnp.uint8)] * (size > 0)

    def _owner(self, value: Value) -> Value:
        return self._owners.get(value, value)

    def _lives(self, steps: Sequence[Step]) -> dict[Value, range]:
        """The launches during which each owner needs the arena."""
        lives: dict[Value, range] = {}
        launches = itertools.accumulate(int(not step.sharing) for step in steps)
        for i, step in zip(launches, steps, strict=True):
            for owner in (self._owner(view.value) for view in (*step.operands, *step.results)):
                if owner not in self.operands and owner not in self._results:
                    lives[owner] = range(lives[owner].start if owner in lives else i, i + 1)
        return lives


def _numbered(values: Iterable[Value]) -> dict[Value, int]:
    return {value: i for i, value in enumerate(dict.fromkeys(values))}


def _arena_offsets(lives: dict[Value, range]) -> dict[Value, int]:
    """In the order in which they are written, each value takes the lowest gap that holds it."""
    offsets: dict[Value, int] = {}
    alive: list[Value] = []
    for value, life in lives.items():
        alive = sorted((v for v in alive if life.start in lives[v]), key=offsets.__getitem__)
        offset = 0
        for other in alive:
            if offset + value.nbytes <= offsets[other]:
                break
            offset = max(offset, -(-(offsets[other] + other.nbytes) // _ALIGNMENT) * _ALIGNMENT)
        offsets[value] = offset
        alive.append(value)
    return offsets
