"""Follows an element of a loop through reshapes, slices, broadcasts and concatenations.

An `Index` says which element of an array each iteration of the loop touches. Where no such formula
holds for the whole loop, the loop is divided, and the work starts again on the new loops.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Index(NamedTuple):
    """`start + sum(strides * position)`, for a position along each axis of the loop."""

    start: int
    strides: tuple[int, ...]

    def times(self, factor: int, plus: int = 0) -> Index:
        return Index(self.start * factor + plus, tuple(factor * s for s in self.strides))

    def bounds(self, sizes: Shape) -> tuple[int, int]:
        """Its lowest and its highest value."""
        reaches = [stride * (size - 1) for stride, size in zip(self.strides, sizes, strict=True)]
        return self.start + sum(min(r, 0) for r in reaches), self.start + sum(
            max(r, 0) for r in reaches
        )


class Loop(NamedTuple):
    """Some elements of an array. `flat` counts through that array in row-major order."""

    sizes: Shape
    flat: Index

    @classmethod
    def over(cls, shape: Shape) -> Loop:
        return cls(shape, Index(0, strides_of(shape)))

    def factored(self, axis: int, inner: int) -> Loop:
        """With two axes in place of one."""
        sizes, strides = list(self.sizes), list(self.flat.strides)
        sizes[axis : axis + 1] = sizes[axis] // inner, inner
        strides.insert(axis, strides[axis] * inner)
        return Loop(tuple(sizes), Index(self.flat.start, tuple(strides)))

    def cut(self, axis: int, at: int) -> list[Loop]:
        def piece(first: int, end: int) -> Loop:
            sizes = (*self.sizes[:axis], end - first, *self.sizes[axis + 1 :])
            return Loop(sizes, self.flat.times(1, plus=first * self.flat.strides[axis]))

        return [piece(0, at), piece(at, self.sizes[axis])]


class Divide(Exception):
    """Asks for other loops in place of this one, because of what happens along `axis`."""

    def __init__(self, axis: int, loops: list[Loop]) -> None:
        self.axis, self.loops = axis, loops


def strides_of(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def ravel(indices: Iterable[Index], strides: Iterable[int], loop: Loop) -> Index:
    """The index in memory, given one along each axis of an array with these strides."""
    start, total = 0, (0,) * len(loop.sizes)
    for index, stride in zip(indices, strides, strict=True):
        start += stride * index.start
        total = tuple(a + stride * b for a, b in zip(total, index.strides, strict=True))
    return Index(start, total)


def unravel(index: Index, shape: Shape, loop: Loop) -> list[Index] | None:
    """The index along each axis of `shape`, or None if some axis would carry into the next."""
    steps, along = strides_of(shape), [[0] * len(loop.sizes) for _ in shape]
    for j, (stride, size) in enumerate(zip(index.strides, loop.sizes, strict=True)):
        if stride and size > 1:
            axis = next(a for a, step in enumerate(steps) if shape[a] > 1 and step <= abs(stride))
            along[axis][j], rest = divmod(stride, steps[axis])
            if rest:
                return None
    indices = [
        Index(index.start // step % size, tuple(strides))
        for step, size, strides in zip(steps, shape, along, strict=True)
    ]
    for own, size in reversed(list(zip(indices, shape, strict=True))):
        lowest, highest = own.bounds(loop.sizes)
        if lowest >= 0 and highest < size:
            continue
        for j, stride in enumerate(own.strides):
            inner = size // stride if stride > 0 and size % stride == 0 else 0
            if 1 < inner < loop.sizes[j] and loop.sizes[j] % inner == 0:
                raise Divide(j, [loop.factored(j, inner)])
        return None
    return indices


def piece_of(index: Index, lengths: Sequence[int], loop: Loop) -> tuple[int, Index]:
    """Which of some concatenated pieces the loop is in, and the index within that piece."""
    piece, first = 0, 0
    while index.start >= first + lengths[piece]:
        piece, first = piece + 1, first + lengths[piece]
    own = index.times(1, plus=-first)

    def fits(sizes: Shape) -> bool:
        lowest, highest = own.bounds(sizes)
        return lowest >= 0 and highest < lengths[piece]

    if fits(loop.sizes):
        return piece, own
    axis = max(range(len(loop.sizes)), key=lambda j: abs(own.strides[j]))
    stride = own.strides[axis]
    lowest, highest = own.bounds((*loop.sizes[:axis], 1, *loop.sizes[axis + 1 :]))
    room = lengths[piece] - 1 - highest if stride > 0 else lowest
    raise Divide(axis, loop.cut(axis, min(max(room // abs(stride) + 1, 1), loop.sizes[axis] - 1)))


def merged(sizes: Shape, indices: Sequence[Index], kept: int) -> tuple[Shape, list[Index]]:
    """Joins neighbouring axes that every index steps through evenly, but for the last `kept`."""
    axes: list[tuple[int, list[int]]] = []
    for j, size in enumerate(sizes):
        strides, is_free = [index.strides[j] for index in indices], j < len(sizes) - kept
        if size == 1 and is_free:
            continue
        if is_free and axes and axes[-1][1] == [size * stride for stride in strides]:
            size *= axes.pop()[0]
        axes.append((size, strides))
    new = [Index(index.start, tuple(s[i] for _, s in axes)) for i, index in enumerate(indices)]
    return tuple(size for size, _ in axes), new
