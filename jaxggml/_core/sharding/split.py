"""Finds the mesh axes that split each of a call's labels.

Axes with the same label are split alike. An axis with the label None must stay whole.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec

Label = str | None
MeshAxes = tuple[Any, ...]


class Grain(NamedTuple):
    """An axis of `size` values, which can be cut only between `pieces` of `step`."""

    label: Label
    size: int
    step: int
    pieces: str


class Labelled(NamedTuple):
    """An array among the operands. `name` is for messages."""

    labels: tuple[Label, ...]
    name: str
    array: jax.Array
    grains: tuple[Grain, ...]


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes of each label that has any. The methods that take arrays run on one device."""

    by_label: Mapping[Label, MeshAxes]

    def axes(self, *labels: Label) -> MeshAxes:
        return tuple(axis for label in labels for axis in self.by_label.get(label, ()))

    def spec(self, labels: Iterable[Label]) -> PartitionSpec:
        return PartitionSpec(*(self.axes(label) or None for label in labels))

    def sum(self, partial: Any, *labels: str) -> Any:
        return jax.lax.psum(partial, axes) if (axes := self.axes(*labels)) else partial

    def own_ids(self, ids: jax.Array, label: str, count: int) -> jax.Array:
        """Counts from this device's first of `count` entries, so that others' are out of range."""
        axes = self.axes(label)
        return ids - count * jax.lax.axis_index(axes) if axes else ids

    def once(self, term: jax.Array | None, label: str) -> jax.Array | None:
        """Zero on all devices but one, for a term of a sum over `label`."""
        if term is None or not (axes := self.axes(label)):
            return term
        return jnp.where(jax.lax.axis_index(axes) == 0, term, 0)


def mesh_of(shardings: Iterable[Any]) -> AbstractMesh:
    """The mesh of `jax.set_mesh`, or else of the operands' types. It may be empty."""
    meshes = jax.sharding.get_abstract_mesh(), *(sharding.mesh for sharding in shardings)
    mesh: AbstractMesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    return mesh


def resolve(
    op: str, operands: Sequence[Labelled], unrelated: tuple[set[str], ...], mesh: AbstractMesh
) -> Split:
    """The split under which no operand moves: one that is whole just gives each device a slice."""
    found: dict[Label, tuple[MeshAxes, str]] = {}
    for operand in operands:
        for position, (label, axes) in enumerate(_splits(operand)):
            where = f"axis {position} of {operand.name} is split over {axes}"
            if label is None and _parts(mesh, axes) > 1:
                raise ValueError(f"{op}: {where}, but it must be whole; use jax.reshard")
            if label is None or not axes:
                continue
            known, elsewhere = found.setdefault(label, (axes, where))
            if known != axes:
                raise ValueError(f"{op}: {elsewhere}, but {where}; they must be split alike")
    _check_distinct(op, found, unrelated)
    split = Split({label: axes for label, (axes, _) in found.items()})
    for operand in operands:
        _check_cuts(op, operand, split, mesh)
    return split


def _splits(operand: Labelled) -> Iterable[tuple[Label, MeshAxes]]:
    for label, entry in zip(operand.labels, jax.typeof(operand.array).sharding.spec, strict=True):
        yield label, () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _parts(mesh: AbstractMesh, axes: MeshAxes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _check_distinct(
    op: str, found: Mapping[Label, tuple[MeshAxes, str]], unrelated: tuple[set[str], ...]
) -> None:
    entries = list(found.items())
    for i, (label, (axes, where)) in enumerate(entries):
        for other, (other_axes, elsewhere) in entries[:i]:
            if set(axes) & set(other_axes) and {label, other} not in unrelated:
                raise ValueError(
                    f"{op}: {elsewhere}, and {where}, so one of them would have to be gathered; "
                    "use different mesh axes, or jax.reshard"
                )


def _check_cuts(op: str, operand: Labelled, split: Split, mesh: AbstractMesh) -> None:
    sizes = zip(operand.labels, operand.array.shape, strict=True)
    for grain in (*operand.grains, *(Grain(label, size, 1, "") for label, size in sizes)):
        axes = split.axes(grain.label)
        if (parts := _parts(mesh, axes)) > 1 and grain.size % (parts * grain.step) != 0:
            rule = f"; it splits only between {grain.pieces}" if grain.pieces else ""
            raise ValueError(
                f"{op}: {operand.name} cannot be split {parts} ways over {axes} along "
                f"{grain.label}, of size {grain.size}{rule}"
            )
