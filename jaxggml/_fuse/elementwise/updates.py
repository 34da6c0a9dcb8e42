"""Cache updates that are written in `jax.numpy`: `dynamic_update_slice` and `.at[].set`.

XLA works out where each slice goes, once for all the layers that use the same positions. The step
then stores its results there, in place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core.checks import MAX_INDEX
from jaxggml._core.plan.steps import View
from jaxggml._fuse import reader
from jaxggml._fuse.elementwise.indices import strides_of
from jaxggml._fuse.elementwise.instructions import has_registers_for
from jaxggml._fuse.program import Equation, Given, Node, Program

NAMES = ("dynamic_update_slice", "scatter")


class Update(NamedTuple):
    """`values[i]` goes to `start + sum(strides * i) + unit * places[...]` in `table`."""

    table: View
    values: View
    start: int
    strides: tuple[int, ...]
    unit: int
    places: View | None
    place_strides: tuple[int, ...]
    nodes: list[Node]  # They compute `places`.


def written(node: Equation, program: Program) -> View | None:
    """The values that the update writes, if a step can do so."""
    table, values, indices = _parts(node)
    usable = (i.dtype.itemsize >= 4 and i.value not in program.after_steps for i in indices)
    if not (has_registers_for(table.dtype) and table.size and all(usable)):
        return None
    windows = _windows(node)
    fits = (v <= table.shape[windows[i]] for i, v in enumerate(values.shape) if i in windows)
    return values if all(fits) else None


def update_of(node: Equation) -> Update | None:
    (table, values, indices), windows = _parts(node), _windows(node)
    steps = strides_of(table.shape)
    # The last position at which the slice can start, along each axis of the table.
    last = [size - 1 for size in table.shape]
    for own, axis in windows.items():
        last[axis] = table.shape[axis] - values.shape[own]
    strides = tuple(steps[windows[i]] if i in windows else 0 for i in range(len(values.shape)))

    start, moving = 0, list[int]()
    if node.name == "scatter":
        numbers = node.params["dimension_numbers"]
        moving = [*numbers.scatter_dims_to_operand_dims, *numbers.operand_batching_dims]
    else:
        for axis, index in enumerate(indices):
            if isinstance(index.value, Given) and index.value.number is not None:
                start += steps[axis] * min(max(int(index.value.number), 0), last[axis])
            elif last[axis]:
                moving.append(axis)
        indices = [indices[axis] for axis in moving]
        if not moving:
            return Update(table, values, start, strides, 1, None, (), [])
    unit = math.gcd(*(steps[axis] for axis in moving)) or 1
    if sum(steps[axis] // unit * last[axis] for axis in moving) > MAX_INDEX:
        return None

    def places_of(*given: jax.Array) -> jax.Array:
        shape, starts = _starts(node, given)
        total, inside = jnp.zeros_like(given[0], jnp.int32, shape=shape), jnp.array(True)
        for axis, first in zip(moving, starts, strict=True):
            clipped = jnp.clip(first, 0, last[axis])
            total += clipped.astype(jnp.int32) * (steps[axis] // unit if last[axis] else 0)
            inside &= clipped == first
        drops = node.name == "scatter" and node.params["mode"] != lax.GatherScatterMode.CLIP
        return jnp.where(inside, total, -1) if drops else total

    nodes: list[Node] = []
    (places,) = reader.read_into(nodes, reader.traced(node.source, places_of, indices), indices)
    along = iter(strides_of(places.shape))
    place_strides = tuple(0 if i in windows else next(along) for i in range(len(values.shape)))
    return Update(table, values, start, strides, unit, places, place_strides, nodes)


def _parts(node: Equation) -> tuple[View, View, list[View]]:
    """The table, the values and the indices."""
    table, first, *others = node.operands
    return (table, others[0], [first]) if node.name == "scatter" else (table, first, others)


def _windows(node: Equation) -> dict[int, int]:
    """For each axis of the values that runs along an axis of the table, that axis."""
    axes = range(len(node.operands[0].shape))
    if node.name != "scatter":
        return {axis: axis for axis in axes}
    numbers = node.params["dimension_numbers"]
    absent = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    return dict(zip(numbers.update_window_dims, (a for a in axes if a not in absent), strict=True))


def _starts(node: Equation, given: Sequence[jax.Array]) -> tuple[tuple[int, ...], list[jax.Array]]:
    """The shape of the list of slices, and where they start along each axis that they move on."""
    if node.name != "scatter":
        return (), list(given)
    (indices,), numbers = given, node.params["dimension_numbers"]
    shape = indices.shape[:-1]
    batches = (
        lax.broadcasted_iota(jnp.int32, shape, i) for i in numbers.scatter_indices_batching_dims
    )
    return shape, [*(indices[..., i] for i in range(indices.shape[-1])), *batches]
