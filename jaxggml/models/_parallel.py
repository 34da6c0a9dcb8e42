"""How a decoder's weights and cache are split across a mesh. The operations do the rest."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding


def move(x: jax.Array, sharding: Sharding) -> jax.Array:
    """Places an array, whether or not it is being traced."""
    is_traced = isinstance(x, jax.core.Tracer)
    moved: jax.Array = jax.reshard(x, sharding) if is_traced else jax.device_put(x, sharding)
    return moved


@dataclasses.dataclass(frozen=True)
class Parallel:
    """Products come in pairs: the first is split by row, and the second along K, with one sum."""

    mesh: Mesh
    tensor_axis: str | None
    expert_axis: str | None

    def __post_init__(self) -> None:
        mesh = self.mesh
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, not {mesh!r}")
        if not mesh.are_all_axes_explicit:
            raise ValueError(f"the mesh's axes must be Explicit, not {mesh.axis_types}")
        if self.tensor_axis is None and self.expert_axis is None:
            raise ValueError("a mesh needs tensor_axis, expert_axis or both")
        for name in (self.tensor_axis, self.expert_axis):
            if name not in (None, *mesh.axis_names):
                raise ValueError(f"the mesh has no axis {name!r}, only {mesh.axis_names}")

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def replicate(self, x: jax.Array) -> jax.Array:
        return move(x, self.replicated)

    @property
    def splits_each_expert(self) -> bool:
        return self.tensor_axis not in (None, self.expert_axis)

    def sharding(self, shape: Sequence[int], split: Sequence[str | None]) -> NamedSharding:
        """For an array whose first axes count what `split` says."""
        return NamedSharding(self.mesh, PartitionSpec(*map(self._mesh_axis, split, shape)))

    def check_heads(self, counts: Iterable[tuple[int, int]]) -> None:
        for heads, kv_heads in sorted(counts):
            if (kv_heads if kv_heads > 1 else heads) % self._tensor_parts:
                raise ValueError(
                    f"{heads} heads with {kv_heads} key heads cannot be split evenly over the "
                    f"{self._tensor_parts} devices of the mesh axis {self.tensor_axis!r}"
                )

    @property
    def _tensor_parts(self) -> int:
        return int(self.mesh.shape.get(self.tensor_axis, 1))

    def _mesh_axis(self, counted: str | None, size: int) -> str | None:
        match counted:
            case "experts":
                return self.expert_axis
            case "expert_hidden" if not self.splits_each_expert:
                return None
            case "vocabulary" if size % self._tensor_parts:  # Such as Granite's 49,155.
                return None
            case "key_heads" if size == 1:
                return None
        return counted and self.tensor_axis
