"""Turns a call on an Explicit mesh into a `shard_map`.

The `shard_map` encloses the reshapes around a primitive too. So kernels, batching rules and
derivatives see only one device's part, and JAX transforms the communication.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from jaxggml._sharding.layout import Layout, Split, mesh_of, resolve
from jaxggml._sharding.mapped import Mapped, unsplit_type

Function = TypeVar("Function", bound=Callable[..., Any])


def sharded(rule: Callable[..., Layout]) -> Callable[[Function], Function]:
    """Decorates a function of checked operands. `rule` takes that function, then its arguments."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if (mesh := _explicit_mesh(args)) is None:
                return function(*args, **kwargs)
            return _map(rule.__name__, rule(function, *args, **kwargs), mesh)

        return cast(Function, call)

    return decorate


def _explicit_mesh(args: Any) -> AbstractMesh | None:
    """The mesh to map over, if the call needs one."""
    arrays = (leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array))
    shardings = [jax.typeof(array).sharding for array in arrays]
    mesh = mesh_of(shardings)
    # On several devices, whole operands need it too: vmap may be hiding a split axis.
    several = any(mesh.shape[axis] > 1 for axis in mesh.explicit_axes)
    return mesh if several or any(any(sharding.spec) for sharding in shardings) else None


def _map(op: str, layout: Layout, mesh: AbstractMesh) -> Any:
    split = resolve(op, layout, mesh)
    operands, tree = jax.tree.flatten(layout.operands)
    results, structure = jax.tree.flatten(layout.results)

    def local(split: Split, *arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(layout.local(split, *jax.tree.unflatten(tree, arrays)))

    in_specs, out_specs = (tuple(map(split.spec, each)) for each in (operands, results))
    mapped = Mapped(op, functools.partial(local, split), mesh, in_specs, out_specs)
    arrays = [operand.array for operand in operands]
    types = jax.eval_shape(functools.partial(local, Split({})), *map(unsplit_type, arrays))
    return jax.tree.unflatten(structure, mapped.bind(arrays, types))


def whole(x: jax.Array) -> jax.Array:
    """Gathers a small array, if it is split."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x
