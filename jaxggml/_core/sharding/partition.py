"""Turns a call on an Explicit mesh into a `shard_map`, as the labels of its axes direct.

The `shard_map` encloses the reshapes around a primitive too. So kernels, batching rules and
derivatives see only one device's part, and JAX transforms the communication.
"""

from __future__ import annotations

import functools
from typing import Any, ClassVar, Generic, TypeVar

import jax
from jax.sharding import AbstractMesh, PartitionSpec

from jaxggml._core.declaration import Declaration
from jaxggml._core.sharding import labels
from jaxggml._core.sharding.mapped import Mapped, unsplit_type
from jaxggml._core.sharding.split import Split, mesh_of, resolve
from jaxggml._core.stack import FLOAT32, Stack

Results = TypeVar("Results")


class Partitioned(Declaration, Generic[Results]):
    """A declaration that can be called. `local` computes it on one device."""

    # Pairs of labels that may be split over the same mesh axis, because no product has both.
    unrelated: ClassVar[tuple[set[str], ...]] = ()

    def __call__(self) -> Results:
        results: Results = _run(self)
        return results

    def local(self) -> Results:
        """The results, for operands in types that the kernels take."""
        raise NotImplementedError

    def alone(self) -> Results:
        """The results on one device, for operands of any type."""
        pairs = zip(
            jax.tree.leaves(self.narrowed().local()), self.result_types().values(), strict=True
        )
        results: Results = self.packed([y.astype(own.dtype) for y, own in pairs])
        return results

    def on_device(self, split: Split) -> Any:
        """One device's part of the results, given its part of the operands."""
        call, chosen = self, set()
        for name, declared, ids in self.given():
            if axis := declared.indexes:
                call = call.replace(**{name: split.own_ids(ids, axis, self.sizes()[axis][0])})
                chosen.add(axis)
        summed = self.summed.split()
        # Along an axis that ids choose from, all devices but one add zeros, which is exact.
        partial = [label for label in summed if label not in chosen and split.axes(label)]
        if not partial:
            return split.sum(call.alone(), *summed)
        for name, declared, w in self.given():
            if isinstance(w, Stack) and (label := declared.axes[-1].label) in partial:
                call = call.replace(
                    **{name: Stack(w.data, w.scale, split.once(w.bias, label), w.qtype)}
                )
        return split.sum(call.replace(dtype=FLOAT32).alone(), *summed).astype(vars(self)["dtype"])


@functools.partial(jax.jit, inline=True)
def _run(call: Partitioned[Any]) -> Any:
    if (mesh := _explicit_mesh(call)) is None:
        return call.alone()
    operands = labels.of_operands(call)
    split = resolve(call.name, operands, call.unrelated, mesh)
    followers = call.followers().items()
    split = Split({**split.by_label, **{label: split.axes(like) for label, like in followers}})
    arrays, tree = jax.tree.flatten(call)

    def local(split: Split, *arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(jax.tree.unflatten(tree, arrays).on_device(split))

    in_specs = tuple(split.spec(operand.labels) for operand in operands)
    out_specs = tuple(map(split.spec, labels.of_results(call)))
    mapped = Mapped(call.name, functools.partial(local, split), mesh, in_specs, out_specs)
    types = jax.eval_shape(functools.partial(local, Split({})), *map(unsplit_type, arrays))
    return call.packed(mapped.bind(arrays, types))


def _explicit_mesh(call: Declaration) -> AbstractMesh | None:
    """The mesh to map over, if the call needs one."""
    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves(call)]
    mesh = mesh_of(shardings)
    # On several devices, whole operands need it too: vmap may be hiding a split axis.
    several = any(mesh.shape[axis] > 1 for axis in mesh.explicit_axes)
    return mesh if several or any(any(sharding.spec) for sharding in shardings) else None


def whole(x: jax.Array) -> jax.Array:
    """Gathers a small array, if it is split."""
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x
