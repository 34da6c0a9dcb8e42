"""Gives each axis of a call's arrays the label that splits it, or None if it must be whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import jax

from jaxggml._core.declaration import Declaration
from jaxggml._core.fields import Axis
from jaxggml._core.qtype import QType
from jaxggml._core.scales import TILE
from jaxggml._core.sharding.split import Grain, Label, Labelled
from jaxggml._core.stack import Stack


def of_operands(call: Declaration) -> list[Labelled]:
    """One for each leaf of the call."""
    layouts, found = call.block_layouts(), []
    declared = {name: _spelled_out(call, own.axes) for name, own, _ in call.given()}
    longer = {
        label
        for name, _, value in call.given()
        for label, size in zip(declared[name], value.shape, strict=True)
        if size != 1
    }

    def labelled(
        name: str, x: jax.Array, labels: Sequence[Label], grains: tuple[Grain, ...] = ()
    ) -> Labelled:
        # An axis of size 1 broadcasts against the others with its label, so it stays whole.
        pairs = zip(labels[len(labels) - x.ndim :], x.shape, strict=True)
        own = tuple(None if size == 1 and label in longer else label for label, size in pairs)
        return Labelled(own, name, x, tuple(grain for grain in grains if grain.label in own))

    for name, _, value in call.given():
        labels = declared[name]
        grains = tuple(_grains(labels, value.shape, *layouts[name])) if name in layouts else ()
        if not isinstance(value, Stack):
            found.append(labelled(name, value, labels, grains))
            continue
        found.append(labelled(name, value.data, labels, grains))
        if value.scale is not None:
            found.append(labelled(f"{name}'s scale", value.scale, labels))
        if value.bias is not None:
            found.append(labelled(f"{name}'s bias", value.bias, labels[:-1]))
    return found


def of_results(call: Declaration) -> list[tuple[Label, ...]]:
    return [_spelled_out(call, call.axes_of(name)) for name in call.result_types()]


def _spelled_out(call: Declaration, axes: Sequence[Axis]) -> tuple[Label, ...]:
    """The axes of a variadic label T become "T 0", "T 1" and so on."""
    splits = {*call.independent.split(), *call.summed.split()} - call.coupled()
    ranks, followers, labels = call.ranks(), call.followers(), list[Label]()
    for label, variadic, _ in axes:
        label = followers.get(label, label)
        names = [f"{label} {i}" for i in range(ranks[label])] if variadic else [label]
        labels += names if label in splits else [None] * len(names)
    return tuple(labels)


def _grains(
    labels: Sequence[Label], shape: tuple[int, ...], qtype: QType, scale: jax.Array | None
) -> Iterator[Grain]:
    size = qtype.block_size
    yield Grain(labels[-1], shape[-1], size, f"{qtype} blocks of {size} values")
    if scale is not None:
        for label, count, factors in zip(labels, shape, scale.shape, strict=True):
            if factors not in (1, count):
                yield Grain(label, count, TILE, f"scale tiles of {TILE} values")
