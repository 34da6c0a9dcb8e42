"""Finds a home for each value of a run of calls, among the buffers of the one call that it becomes.

Those buffers are the values that the run reads from outside, the values that outlive it, and last
an arena, whose bytes the other values use in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxggml._fuse.program import Call, Value

_ALIGNMENT = 256


class Homes:
    def __init__(self, run: Sequence[Call], outlives_run: Callable[[Value], bool]) -> None:
        # A result that is written in place lives in the memory of the value that it replaces.
        self._owners: dict[Value, Value] = {}
        outside: dict[Value, None] = {}
        for call in run:
            outside.update({v: None for v, _ in call.operands if v not in self._owners})
            for i, (value, _) in enumerate(call.results):
                self._owners[value] = (
                    self._owner(call.operands[i].value) if i < call.in_place else value
                )

        overwritten = [owner for owner in dict.fromkeys(self._owners.values()) if owner in outside]
        self.in_place = len(overwritten)
        self.operands = _numbered([*overwritten, *outside])
        self._outliving = [value for value in self._owners if outlives_run(value)]
        self._results = _numbered([*overwritten, *map(self._owner, self._outliving)])
        self._offsets = _arena_offsets(self._lives(run))

    def place_of(self, value: Value) -> tuple[int, int]:
        """Its buffer, numbered through the operands and the results, and its offset there."""
        if value in self.operands:
            return self.operands[value], 0
        owner = self._owner(value)
        result = self._results.get(owner, len(self._results))
        return len(self.operands) + result, self._offsets.get(owner, 0)

    def result_types(self) -> list[jax.ShapeDtypeStruct]:
        size = max((offset + value.nbytes for value, offset in self._offsets.items()), default=0)
        arena = jax.ShapeDtypeStruct((size,), jnp.uint8)
        return [*(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in self._results), arena]

    def kept(self) -> dict[Value, int]:
        """Which result holds each value that outlives the run."""
        return {value: self._results[self._owner(value)] for value in self._outliving}

    def _owner(self, value: Value) -> Value:
        return self._owners.get(value, value)

    def _lives(self, run: Sequence[Call]) -> dict[Value, range]:
        """The calls during which each owner needs the arena."""
        lives: dict[Value, range] = {}
        for i, call in enumerate(run):
            for owner in (self._owner(view.value) for view in (*call.operands, *call.results)):
                if owner not in self.operands and owner not in self._results:
                    lives[owner] = range(lives[owner].start if owner in lives else i, i + 1)
        return lives


def _numbered(values: Sequence[Value]) -> dict[Value, int]:
    return {value: i for i, value in enumerate(dict.fromkeys(values))}


def _arena_offsets(lives: dict[Value, range]) -> dict[Value, int]:
    """In the order of their births, each value takes the lowest gap that holds it."""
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
