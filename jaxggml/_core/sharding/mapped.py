"""A `shard_map` behind a primitive of its own, for the sake of vmap.

Where vmap maps an axis that is split, JAX leaves that mesh axis out of an inner `shard_map`, and
XLA would then gather along it. Here the mapped axis joins the specs instead.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxggml._core import derivatives
from jaxggml._core.sharding import gathers

Arrays = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Mapped:
    """A function of one device's parts of some arrays, and how those and its results are split."""

    name: str
    local: Callable[..., Arrays] = dataclasses.field(repr=False)
    mesh: AbstractMesh = dataclasses.field(repr=False)
    in_specs: tuple[PartitionSpec, ...]
    out_specs: tuple[PartitionSpec, ...]

    def __call__(self, *arrays: jax.Array) -> Arrays:
        mesh = self.mesh
        gathers.warn_if_nested(self.name, mesh, arrays)
        # Unless told otherwise, shard_map takes every axis that it can, which vmap may limit.
        axes = set(mesh.explicit_axes if mesh.auto_axes else ())
        with jax.sharding.use_abstract_mesh(mesh):
            parts = map(_split_by, self.in_specs, arrays)
            specs = {"in_specs": self.in_specs, "out_specs": list(self.out_specs)}
            return on_each_device(self.local, *parts, **specs, axis_names=axes)

    def bind(self, arrays: Sequence[jax.Array], results: Sequence[Any]) -> Arrays:
        """Like a call, given the shapes and types of the results."""
        types = tuple((result.shape, result.dtype) for result in results)
        bound: Arrays = mapped_p.bind(*vary_together(arrays), mapped=self, types=types)
        return bound


def on_each_device(local: Callable[..., Arrays], *arrays: jax.Array, **options: Any) -> Arrays:
    """A `shard_map` that leaves empty operands unused, or jaxlib 0.11.2's compiler would crash."""

    def body(*parts: jax.Array) -> Arrays:
        return local(*(jnp.zeros_like(x) if 0 in x.shape else x for x in parts))

    results: Arrays = jax.shard_map(body, **options)(*arrays)
    return results


def _split_by(spec: PartitionSpec, array: jax.Array) -> jax.Array:
    """A whole array gives each device a slice, which takes no communication."""
    split: jax.Array = jax.reshard(array, spec) if any(spec) else array
    return split


def vary_together(leaves: Sequence[jax.Array]) -> Arrays:
    """Under shard_map, makes every operand vary over the mesh axes that any of them does."""
    varying = [jax.typeof(leaf).manual_axis_type.varying for leaf in leaves]
    every = frozenset().union(*varying)
    return [
        leaf if own == every else jax.lax.pcast(leaf, tuple(every - own), to="varying")
        for leaf, own in zip(leaves, varying, strict=True)
    ]


def over_batch(
    name: str, function: Callable[..., Arrays], arrays: Arrays, batched: Sequence[bool]
) -> Arrays:
    """Runs a batching rule on each device's part of the batch, which is the first axis.

    That axis is still split if differentiation has already made a `shard_map` of the primitive.
    """
    mesh, axes = _batch_split(arrays, batched)
    if axes is None:
        return function(*arrays)
    count = len(jax.eval_shape(function, *map(unsplit_type, arrays)))
    in_specs = tuple(PartitionSpec(axes) if mark else PartitionSpec() for mark in batched)
    return Mapped(name, function, mesh, in_specs, (PartitionSpec(axes),) * count)(*arrays)


def unsplit_type(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _batch_split(arrays: Arrays, batched: Sequence[bool]) -> tuple[Any, Any]:
    """The mesh and the mesh axes that split the batch, or two Nones."""
    for array, mark in zip(arrays, batched, strict=True):
        if mark and (sharding := jax.typeof(array).sharding).spec[0] is not None:
            return sharding.mesh, sharding.spec[0]
    return None, None


def _abstract_eval(*avals: Any, mapped: Mapped, types: Any) -> list[Any]:
    return [
        avals[0].update(shape, dtype, weak_type=False, sharding=NamedSharding(mapped.mesh, spec))
        for (shape, dtype), spec in zip(types, mapped.out_specs, strict=True)
    ]


def _batch(
    arrays: Arrays, axes: Sequence[int | None], *, mapped: Mapped, types: Any
) -> tuple[Arrays, list[int]]:
    batched = [axis is not None for axis in axes]
    arrays = [x if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(arrays, axes, strict=True)]
    size, (_, split) = arrays[batched.index(True)].shape[0], _batch_split(arrays, batched)
    specs = zip(mapped.in_specs, batched, strict=True)
    wider = dataclasses.replace(
        mapped,
        local=jax.vmap(mapped.local, tuple(0 if mark else None for mark in batched)),
        in_specs=tuple(PartitionSpec(split, *spec) if mark else spec for spec, mark in specs),
        out_specs=tuple(PartitionSpec(split, *spec) for spec in mapped.out_specs),
    )
    results = [jax.ShapeDtypeStruct((size, *shape), dtype) for shape, dtype in types]
    return wider.bind(arrays, results), [0] * len(types)


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, mapped: Mapped, types: Any) -> Any:
    """It is differentiated as the `shard_map` that it stands for."""
    # With nothing split, an outer vmap may have taken every mesh axis and left shard_map none.
    function = mapped if any(map(any, mapped.in_specs)) else mapped.local
    pushed = derivatives.push(function, list(arrays), derivatives.from_jax(tangents))
    return derivatives.to_jax(*pushed)


def _transpose(cotangents: Sequence[Any], *arrays: Any, mapped: Mapped, types: Any) -> list[Any]:
    return derivatives.transpose(mapped, cotangents, arrays)


mapped_p = Primitive("jaxggml_mapped")
mapped_p.multiple_results = True
mapped_p.def_impl(functools.partial(xla.apply_primitive, mapped_p))
mapped_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[mapped_p] = _batch
ad.primitive_jvps[mapped_p] = _jvp
ad.primitive_transposes[mapped_p] = _transpose
mlir.register_lowering(
    mapped_p, mlir.lower_fun(lambda *arrays, mapped, types: mapped(*arrays), multiple_results=True)
)
