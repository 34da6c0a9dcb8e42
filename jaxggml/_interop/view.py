"""`View`: a quantized array after any transposes, reshapes and casts, none of which is done."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxggml._core import scales
from jaxggml._core.array import QuantizedArray
from jaxggml._core.stack import DType


class NeedsValues(Exception):
    """An operation cannot work on the blocks. The message completes "it ..."."""


class Part(NamedTuple):
    """One factor of an axis of the stored array. Axes count from the end, so -1 holds blocks."""

    axis: int
    stride: int
    size: int


Parts = tuple[Part, ...]


def size_of(parts: Iterable[Part]) -> int:
    return math.prod(part.size for part in parts)


def in_stored_order(parts: Iterable[Part]) -> Parts:
    return tuple(sorted(parts, key=lambda part: (part.axis, -part.stride)))


def whole(axis: int, size: int) -> Parts:
    return () if size == 1 else (Part(axis, 1, size),)


def regroup(x: jax.Array, before: Sequence[Parts], after: Sequence[Parts]) -> jax.Array:
    """Changes the last axes of `x` from one grouping of some parts to another."""
    outer = x.shape[: x.ndim - len(before)]
    old, new = sum(before, ()), sum(after, ())
    if old != new:
        x = x.reshape(*outer, *(part.size for part in old))
        x = x.transpose(*range(len(outer)), *(len(outer) + old.index(part) for part in new))
    return x.reshape((*outer, *map(size_of, after)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """Each of `axes` runs through its parts of `stored`, the last one fastest."""

    stored: QuantizedArray
    axes: tuple[Parts, ...] = dataclasses.field(metadata={"static": True})
    dtype: DType = dataclasses.field(metadata={"static": True})
    name: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, w: QuantizedArray, dtype: DType, name: str) -> View:
        axes = tuple(whole(axis, w.shape[axis]) for axis in range(-w.ndim, 0))
        if w.transposed:
            return cls.of(w.mT, dtype, name).transpose([*range(w.ndim - 2), -1, -2])
        return cls(w if w.ndim > 1 else w[None], axes, dtype, name)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.axes))

    @property
    def columns(self) -> Parts:
        """The parts of the axis that is held in blocks."""
        return self._stored_axes()[-1]

    @property
    def rows(self) -> Parts:
        return sum(self._stored_axes()[:-1], ())

    def _stored_axes(self) -> list[Parts]:
        parts = in_stored_order(sum(self.axes, ()))
        return [tuple(p for p in parts if p.axis == axis) for axis in range(-self.stored.ndim, 0)]

    def dequantize(self) -> jax.Array:
        return regroup(self.stored.dequantize(self.dtype), self._stored_axes(), self.axes)

    def transpose(self, order: Iterable[int]) -> View:
        return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reshape(self, shape: Sequence[int]) -> View:
        left: list[Part] = []
        for part in sum(self.axes, ()):
            if left and left[-1][:2] == (part.axis, part.stride * part.size):
                part = part._replace(size=left.pop().size * part.size)
            left.append(part)
        axes = []
        for size in reversed(shape):
            parts: Parts = ()
            while size > 1:
                axis, stride, available = left.pop()
                taken = min(size, available)
                if size % taken or available % taken:
                    raise NeedsValues("mixes the weight's axes")
                if taken < available:
                    left.append(Part(axis, stride * taken, available // taken))
                parts, size = (Part(axis, stride, taken), *parts), size // taken
            axes.append(parts)
        return dataclasses.replace(self, axes=tuple(reversed(axes)))

    def arranged(self, *groups: Parts) -> QuantizedArray:
        """The blocks, with an axis for each group of the rows. Out of stored order, they move."""
        w, before = self.stored, self._stored_axes()[:-1]
        if list(groups) == before:
            return w

        def move(leaf: jax.Array, before: list[Parts], after: Sequence[Parts]) -> jax.Array:
            last = (Part(-1, 1, leaf.shape[-1]),)
            return regroup(leaf, [*before, last], [*after, last])

        scale = w.scale
        if scale is not None and groups[-1] == before[-1]:  # The matrices stay whole.
            own = (Part(-2, 1, scale.shape[-2]),)
            scale = move(scale, [*before[:-1], own], [*groups[:-1], own])
        elif scale is not None:
            if scales.is_tiled(scale, w.shape[-2]):
                raise NeedsValues("cuts the tiles of the weight's scale")
            scale = move(jnp.broadcast_to(scale, (*w.shape[:-1], 1)), before, groups)
        return QuantizedArray(move(w.data, before, groups), w.qtype, scale)

    def isolate(self, axis: int) -> tuple[View, int]:
        """The same values, with `axis` as one axis of the stored array, and which that is."""
        own = self.axes[axis]
        if any(part.axis == -1 for part in own):
            raise NeedsValues("cuts the axis that the weight's blocks run along")
        stored = self._stored_axes()[:-1]
        if own and own in stored:
            return self, own[0].axis
        others = [tuple(part for part in parts if part not in own) for parts in stored]
        groups = [own, *others]
        renamed = {
            part: Part(at - len(groups) - 1, size_of(parts[i + 1 :]), part.size)
            for at, parts in enumerate(groups)
            for i, part in enumerate(parts)
        }
        axes = tuple(tuple(renamed.get(part, part) for part in parts) for parts in self.axes)
        return dataclasses.replace(self, stored=self.arranged(*groups), axes=axes), -len(groups) - 1

    def index(self, axis: int, key: slice | jax.Array) -> View:
        """Applies a slice or a vector of ids to one axis."""
        view, at = self.isolate(axis)
        try:
            stored = view.stored[(..., key, *[slice(None)] * (-1 - at))]
        except ValueError:
            raise NeedsValues("cuts the tiles of the weight's scale") from None
        axes = (*view.axes[:axis], whole(at, stored.shape[at]), *view.axes[axis + 1 :])
        return dataclasses.replace(view, stored=stored, axes=axes)

    def for_scan(self) -> View:
        """A view without the first axis, which is left as the first of its leaves, to scan over."""
        view, at = self.isolate(0)
        groups = view._stored_axes()[:-1]
        if at != -view.stored.ndim or at == -2:
            others = [() if parts == view.axes[0] else parts for parts in groups]
            view = dataclasses.replace(view, stored=view.arranged(view.axes[0], *others))
        return dataclasses.replace(view, axes=view.axes[1:])

    def after_scan(self) -> View:
        """The inverse of `for_scan`."""
        first = whole(-self.stored.ndim, len(self.stored))
        return dataclasses.replace(self, axes=(first, *self.axes))
