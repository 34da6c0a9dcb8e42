"""Keeps weights and results on the meshes that the program was traced for.

A lookup in a split table is usually written with `auto_axes`, where the kernels would gather the
table. So a weight follows the program onto Auto axes only once something else needs it there.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxggml._interop.view import NeedsValues, View


def _is_left_behind(w: View, mesh: Any) -> bool:
    own = jax.typeof(w.stored.data).sharding.mesh
    return bool(set(own.explicit_axes) & set(mesh.auto_axes))


def _replicated(tree: Any, mesh: Any) -> Any:
    return jax.reshard(tree, NamedSharding(mesh, PartitionSpec()))


def on_current_mesh(value: Any) -> Any:
    mesh = jax.sharding.get_abstract_mesh()
    if not (isinstance(value, View) and _is_left_behind(value, mesh)):
        return value

    def move(leaf: jax.Array) -> Any:
        splits = [s if isinstance(s, tuple) else (s,) for s in jax.typeof(leaf).sharding.spec]
        kept = (tuple(n for n in split if n in mesh.explicit_axes) or None for split in splits)
        return jax.reshard(leaf, NamedSharding(mesh, PartitionSpec(*kept)))

    return jax.tree.map(move, value)


def on_own_mesh(lookup: Callable[[jax.Array], jax.Array], w: View, ids: jax.Array) -> jax.Array:
    """`lookup(ids)`, computed where `w` is."""
    if not _is_left_behind(w, mesh := jax.sharding.get_abstract_mesh()):
        return lookup(ids)
    with jax.sharding.use_abstract_mesh(own := jax.typeof(w.stored.data).sharding.mesh):
        rows = lookup(_replicated(ids, own))
    moved: jax.Array = _replicated(rows, mesh)
    return moved


def reshard(result: Any, w: View, **_: Any) -> View:
    if _is_left_behind(w, mesh := result.sharding.mesh):
        return w
    names = [None] * w.stored.ndim
    for parts, split in zip(w.axes, result.sharding.spec, strict=True):
        if split and parts:
            axis, stride, size = parts[0]
            if stride * size != w.stored.shape[axis]:
                raise NeedsValues("would interleave the devices' parts of the weight")
            names[axis] = split

    def move(leaf: jax.Array) -> Any:
        # A scale is split only along the axes that it shares with the blocks.
        sizes = zip(names, leaf.shape, w.stored.data.shape, strict=True)
        spec = PartitionSpec(*(split if own == full else None for split, own, full in sizes))
        return jax.reshard(leaf, NamedSharding(mesh, spec))

    return dataclasses.replace(w, stored=jax.tree.map(move, w.stored))


def sharded_as(expected: Any, value: Any) -> Any:
    """The rest of the program was traced for the type `expected`."""
    if isinstance(value, View) or jax.typeof(value).sharding.spec == expected.sharding.spec:
        return value
    return jax.reshard(value, expected.sharding)
