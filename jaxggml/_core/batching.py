"""The `vmap` rule of every operation: the batch joins an axis that the operation already has.

`mul_mat` of a batch of activations, say, is `mul_mat` of more tokens. Where no axis will do without
copying weights or a large mask, the batch becomes a loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core import symbolic
from jaxggml._core.checks import offset_ids
from jaxggml._core.declaration import Declaration
from jaxggml._core.fields import Axis, Operand
from jaxggml._core.stack import Stack

Call = TypeVar("Call", bound=Declaration)

# An operand that broadcasts, such as a mask, may be copied out to this many elements.
_MOST_COPIED = 1 << 20


def batched(
    compute: Callable[[Call], Any], call: Call, marks: Any, choices: Iterable[str]
) -> list[jax.Array]:
    """The results, with the batch as their first axis.

    Args:
        compute: Computes a call that has no batch.
        call: Its mapped operands have the batch as their first axis.
        marks: The same tree, with True for each of those.
        choices: Groups of labels that the batch may join together, best first.
    """
    for choice in choices:
        if (join := _Join.of(call, marks, set(choice.split()))).is_possible():
            return join.parted(jax.tree.leaves(compute(join.joined())))
    mapped = jax.tree.map(lambda mark, x: x if mark else None, marks, call)

    def one(own: Any) -> list[jax.Array]:
        whole = jax.tree.map(lambda x, part: x if part is None else part, call, own)
        return jax.tree.leaves(compute(whole))

    results: list[jax.Array] = lax.map(one, mapped)
    return results


def batch_size(call: Any, marks: Any) -> int:
    size: int = jax.tree.leaves(call)[jax.tree.leaves(marks).index(True)].shape[0]
    return size


class _Join(NamedTuple):
    """One way to put the batch into a call: in the axes that have these labels."""

    call: Any
    marks: Any
    labels: set[str]
    size: int
    element: Declaration  # The call for one element of the batch, with types for operands.

    @classmethod
    def of(cls, call: Any, marks: Any, labels: set[str]) -> _Join:
        element = jax.tree.map(lambda x, m: jax.ShapeDtypeStruct(x.shape[m:], x.dtype), call, marks)
        return cls(call, marks, labels, batch_size(call, marks), element)

    def is_possible(self) -> bool:
        if self.labels & self.element.coupled():
            return False
        return all(self._can_take(*operand) for operand in self.element.given())

    def joined(self) -> Any:
        changes = {}
        for name, declared, value in self.element.given():
            if not self._stays(name, declared, value):
                changes[name] = self._join(name, declared)
        return self.call.replace(**changes)

    def parted(self, results: list[jax.Array]) -> list[jax.Array]:
        parted = []
        for (name, own), y in zip(self.element.result_types().items(), results, strict=True):
            axis, at = self._place(self.element.axes_of(name))
            at += self._is_inner(axis)
            parted.append(
                jnp.moveaxis(y.reshape(*own.shape[:at], self.size, *own.shape[at:]), at, 0)
            )
        return parted

    def _has_label(self, declared: Operand) -> bool:
        return any(axis.label in self.labels for axis in declared.axes)

    def _place(self, axes: tuple[Axis, ...]) -> tuple[Axis, int]:
        """The declared axis that the batch joins, and its position in the array."""
        index = next(i for i, axis in enumerate(axes) if axis.label in self.labels)
        ranks = self.element.ranks()
        return axes[index], sum(ranks.get(axis.label, 1) for axis in axes[:index])

    def _is_inner(self, axis: Axis) -> bool:
        # Copies of a query head must be neighbours, to stay on their head of the cache.
        return axis.label in self.element.split_like.values()

    def _is_mapped(self, name: str) -> bool:
        return any(jax.tree.leaves(getattr(self.marks, name)))

    def _stays(self, name: str, declared: Operand, value: Any) -> bool:
        """Whether the operand serves the whole batch as it is."""
        if not self._has_label(declared):
            return True
        axis, at = self._place(declared.axes)
        broadcasts = axis.broadcasts and not axis.variadic and value.shape[at] == 1
        return broadcasts and not self._is_mapped(name)

    def _can_take(self, name: str, declared: Operand, value: Any) -> bool:
        if self._stays(name, declared, value):
            return not self._is_mapped(name)
        if isinstance(value, Stack):
            return getattr(self.marks, name).data or name in self.element.updated()
        axis, at = self._place(declared.axes)
        if not axis.broadcasts or axis.variadic or len(value.shape) == 1:
            return True
        count = self.element.sizes()[axis.label][0]
        joined = self.size * count * math.prod(value.shape[:at] + value.shape[at + 1 :])
        if joined == getattr(self.call, name).size:
            return True
        return not symbolic.is_symbolic(joined) and joined <= _MOST_COPIED

    def _join(self, name: str, declared: Operand) -> Any:
        (axis, at), sizes = self._place(declared.axes), self.element.sizes()

        def join(x: jax.Array, is_mapped: bool) -> jax.Array:
            shape = [self.size, *x.shape[is_mapped:]]
            if axis.broadcasts and not axis.variadic:
                shape[1 + at] = sizes[axis.label][0]
            elif axis.broadcasts and not is_mapped and name not in self.element.block_layouts():
                shape[0] = 1
            x = jnp.broadcast_to(x, shape)
            if declared.indexes in self.labels:
                x = offset_ids(x, math.prod(sizes[declared.indexes]))
            x = jnp.moveaxis(x, 0, at + self._is_inner(axis))
            return x if axis.variadic else lax.collapse(x, at, at + 2)

        return jax.tree.map(join, getattr(self.call, name), getattr(self.marks, name))
