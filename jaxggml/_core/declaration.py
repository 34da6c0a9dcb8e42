"""`Declaration`: an operation's operands, attributes and results, stated once.

A subclass is a dataclass, and an instance is one call: a pytree whose leaves are the operands, and
whose other fields are static attributes. The rest of this package derives the result's type,
`vmap`, sharding and the native interface from the labels of the axes.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp

from jaxggml._core import stack
from jaxggml._core.fields import Axis, Kind, Operand, Result, operand
from jaxggml._core.qtype import QType
from jaxggml._core.stack import Stack

Shape = tuple[int, ...]


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(operand,))
class _Dataclass:
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(cls, frozen=True, kw_only=True, eq=False, repr=False)


class Declaration(_Dataclass):
    """Subclasses set the class attributes that differ from these. Labels are joined by spaces."""

    name: ClassVar[str]
    # The axes along which devices can work without each other. Any axis that is neither here nor
    # in `summed` must be whole on each device.
    independent: ClassVar[str] = ""
    # The axes that the result sums over. If one is split, the devices add up their results.
    summed: ClassVar[str] = ""
    # Axes that are split like another of a different size, unless their own size is 1.
    split_like: ClassVar[Mapping[str, str]] = {}
    # The platforms that have a kernel, and the largest size that it takes for some axes.
    kernels: ClassVar[tuple[str, ...]] = ()
    largest: ClassVar[Mapping[str, int]] = {}
    # Whether ffi/cuda/ defines `workspace_bytes` for it.
    needs_workspace: ClassVar[bool] = False
    # Whether its kernels take several steps in one launch.
    shares_launches: ClassVar[bool] = False
    # A C++ struct that `prepare` makes once from the step, and enums that its kernels need.
    prepared_as: ClassVar[str | None] = None
    enums: ClassVar[tuple[type[enum.IntEnum], ...]] = ()

    # These follow from the fields.
    operands: ClassVar[dict[str, Operand]]
    attributes: ClassVar[tuple[str, ...]]
    results: ClassVar[dict[str, Result]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        fields = dataclasses.fields(cls)
        cls.operands = {f.name: f.metadata["operand"] for f in fields if f.metadata}
        cls.attributes = tuple(f.name for f in fields if not f.metadata)
        members = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
        cls.results = {name: x for name, x in members.items() if isinstance(x, Result)}
        jax.tree_util.register_dataclass(cls, [*cls.operands], cls.attributes)

    def fields_of(self, base: type[Declaration]) -> dict[str, Any]:
        """The operands and attributes that it has from `base`, for a call of a sibling."""
        return {name: getattr(self, name) for name in (*base.operands, *base.attributes)}

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def given(self) -> Iterator[tuple[str, Operand, Any]]:
        """The name, declaration and value of each operand that this call has."""
        synonyms = self.synonyms()
        for name, declared in self.operands.items():
            if (value := getattr(self, name)) is not None:
                if synonyms:  # Most operations have none, and tracing comes here very often.
                    axes = _relabelled(declared.axes, synonyms)
                    declared = dataclasses.replace(declared, axes=axes)
                yield name, declared, value

    def synonyms(self) -> Mapping[str, str]:
        """Labels that, in this call, are other names for the label that they map to.

        A cache's first axis, say, counts pages if there is a page table, and is otherwise the
        batch. The native interface has both labels, so its kernels must compare their sizes.
        """
        return {}

    def coupled(self) -> set[str]:
        """The axes that are not independent in this call, although they are in others."""
        return set()

    def followers(self) -> dict[str, str]:
        """The part of `split_like` that holds in this call."""
        pairs, sizes, coupled = self.split_like.items(), self.sizes(), self.coupled()
        return {own: like for own, like in pairs if sizes[own] != (1,) and own not in coupled}

    def block_layouts(self) -> dict[str, tuple[QType, jax.Array | None]]:
        """The format and scale of each operand whose values are, or are to be, in blocks."""
        return {name: (w.format, w.scale) for name, _, w in self.given() if isinstance(w, Stack)}

    def workspace_is_capped(self) -> bool:
        """Whether the kernel takes a batch in pieces to stay within `MOST_SCRATCH_BYTES`."""
        return False

    def ranks(self) -> dict[str, int]:
        """How many axes each variadic label stands for. Each operand may introduce one."""
        ranks = self.known_ranks()
        for _, declared, value in self.given():
            if new := [a.label for a in declared.axes if a.variadic and a.label not in ranks]:
                (label,) = new
                others = sum(ranks.get(a.label, 1) for a in declared.axes if a.label != label)
                ranks[label] = len(value.shape) - others
        return ranks

    def known_ranks(self) -> dict[str, int]:
        """For variadic labels whose ranks do not follow from the operands'."""
        return {}

    def sizes(self) -> dict[str, Shape]:
        """The sizes of each label's axes."""
        ranks, sizes, broadcast = self.ranks(), dict[str, Shape]({"1": (1,)}), dict[str, Shape]()
        for _, declared, value in self.given():
            if declared.kind not in (Kind.SCALE, Kind.ANY):
                for axis, part in cut(declared.axes, ranks, value.shape):
                    if not axis.broadcasts:
                        sizes.setdefault(axis.label, part)
                    elif broadcast.get(axis.label, (1,)) == (1,):
                        broadcast[axis.label] = part
        return broadcast | sizes

    def result_types(self, scratch: bool = False) -> dict[str, jax.ShapeDtypeStruct]:
        """Of the results that this call has. A label that no operand has names an attribute."""
        sizes, types = self.sizes(), {}
        for name, result in self.results.items():
            if (result.scratch and not scratch) or (result.when and not getattr(self, result.when)):
                continue
            if result.updates:
                before = getattr(self, result.updates)
                data = before.data if isinstance(before, Stack) else before
                types[name] = jax.ShapeDtypeStruct(data.shape, data.dtype)
                continue
            labels = (axis.label for axis in self.axes_of(name))
            parts = (sizes[a] if a in sizes else (getattr(self, a),) for a in labels)
            types[name] = self._type_of(result, [size for part in parts for size in part])
        return types

    def _type_of(self, result: Result, shape: list[int]) -> jax.ShapeDtypeStruct:
        if result.kind is Kind.BLOCKS:
            row_bytes = getattr(self, result.dtype).row_bytes(shape[-1])
            return jax.ShapeDtypeStruct((*shape[:-1], row_bytes), jnp.uint8)
        if result.kind is Kind.FLOATS:
            source = getattr(self, result.dtype)
            return jax.ShapeDtypeStruct(shape, getattr(source, "dtype", source))
        return jax.ShapeDtypeStruct(shape, result.kind.name.lower())

    def has_scratch(self) -> bool:
        return any(result.scratch for result in self.results.values())

    def axes_of(self, result: str) -> tuple[Axis, ...]:
        declared = self.results[result]
        source = self.operands[declared.updates] if declared.updates else declared
        return _relabelled(source.axes, self.synonyms())

    def updated(self) -> set[str]:
        """The operands that are overwritten."""
        return {result.updates for result in self.results.values() if result.updates}

    def packed(self, arrays: Sequence[Any]) -> Any:
        """What a call returns: its one result, or else a tuple with None for each absent one."""
        present = dict(zip(self.result_types(), arrays, strict=True))
        results = tuple(present.get(name) for name, r in self.results.items() if not r.scratch)
        return results[0] if len(results) == 1 else results

    def narrowed(self) -> Self:
        """The call with float32 in place of floats that no kernel reads or writes."""
        changes: dict[str, Any] = {}
        for name, declared, value in self.given():
            if declared.kind is Kind.BLOCKS and name not in self.updated():
                changes[name] = value.narrowed()
            elif declared.kind is Kind.FLOAT32:
                changes[name] = value.astype(jnp.float32)
            elif declared.kind is Kind.FLOATS or (
                declared.kind is Kind.FLOATS_OR_FP8 and value.dtype != jnp.float8_e4m3fn
            ):
                changes[name] = stack.narrowed(value)
        if "dtype" in self.attributes:
            changes["dtype"] = stack.kernel_dtype(vars(self)["dtype"])
        return self.replace(**changes)

    def folded(self) -> Self:
        """The call with exactly one axis for each variadic label."""
        ranks, sizes, changes = self.ranks(), self.sizes(), dict[str, Any]()
        for name, declared, value in self.given():
            if isinstance(value, Stack):
                variadic = declared.axes[0].variadic or len(declared.axes) == 3
                changes[name] = value.folded() if variadic else value
                continue
            # Axes that broadcast can be folded only if all of them do.
            parts = [
                sizes[axis.label] if axis.variadic and math.prod(part) != 1 else part
                for axis, part in cut(declared.axes, ranks, value.shape)
            ]
            whole = jnp.broadcast_to(value, [size for part in parts for size in part])
            changes[name] = whole.reshape([math.prod(part) for part in parts])
        return self.replace(**changes)


def cut(axes: Sequence[Axis], ranks: Mapping[str, int], shape: Shape) -> list[tuple[Axis, Shape]]:
    """Pairs each declared axis with its part of `shape`."""
    parts, start = [], 0
    for axis in axes:
        end = start + ranks.get(axis.label, 1)
        parts.append((axis, tuple(shape[start:end])))
        start = end
    return parts


def _relabelled(axes: tuple[Axis, ...], synonyms: Mapping[str, str]) -> tuple[Axis, ...]:
    return tuple(
        axis._replace(label=synonyms[axis.label]) if axis.label in synonyms else axis
        for axis in axes
    )
