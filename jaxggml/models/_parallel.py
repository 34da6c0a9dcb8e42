"""How a decoder's weights and cache are split across a mesh. The operations do the rest."""

import dataclasses

from jax.sharding import Mesh, NamedSharding, PartitionSpec


@dataclasses.dataclass(frozen=True)
class Parallel:
    """Products come in pairs: the first is split by row, and the second along K, with one sum."""

    mesh: Mesh
    tensor_axis: str | None
    expert_axis: str | None
    key_axis: str | None  # The tensor axis, unless every device has the only key head.

    def sharding(self, *axes: str | None) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def of_tensor(self, name: str, shape: tuple[int, ...]) -> NamedSharding:
        """The sharding of a file's tensor. Those not named here are on every device."""
        stem, _, kind = name.rpartition(".")
        tensor, expert = self.tensor_axis, self.expert_axis
        hidden = None if tensor == expert else tensor  # Of each expert.
        match stem.rpartition(".")[2]:
            case "token_embd" | "output":
                # Vocabularies come in any size, such as Granite's 49,155.
                axes = [None if shape[0] % self.mesh.shape.get(tensor, 1) else tensor]
            case "attn_k" | "attn_v":
                axes = [self.key_axis]
            case "attn_q" | "attn_sinks":
                axes = [tensor]
            case "ffn_gate" | "ffn_up" | "ffn_gate_shexp" | "ffn_up_shexp":
                axes = [tensor]
            case "attn_output" | "ffn_down" | "ffn_down_shexp":
                axes = [None, tensor]
            case "ffn_gate_up_exps" if hidden:
                raise ValueError(
                    f"{name} splits only by expert, so expert_axis must be the tensor_axis"
                )
            case "ffn_gate_exps" | "ffn_up_exps" | "ffn_gate_up_exps":
                axes = [expert, hidden]
            case "ffn_down_exps":
                axes = [expert, None, hidden]
            case _:
                axes = []
        # A bias has all of its weight's axes but K.
        return self.sharding(*axes[: len(shape) if kind in ("weight", "bias") else 0])


def plan(
    mesh: Mesh | None, tensor_axis: str | None, expert_axis: str | None, heads: int, kv_heads: int
) -> Parallel:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {mesh!r}")
    if not mesh.are_all_axes_explicit:
        raise ValueError(f"the mesh's axes must be Explicit, not {mesh.axis_types}")
    if tensor_axis is None and expert_axis is None:
        raise ValueError("a mesh needs tensor_axis, expert_axis or both")
    for name in (tensor_axis, expert_axis):
        if name not in (None, *mesh.axis_names):
            raise ValueError(f"the mesh has no axis {name!r}, only {mesh.axis_names}")
    parts = mesh.shape.get(tensor_axis, 1)
    if (kv_heads if kv_heads > 1 else heads) % parts:
        raise ValueError(
            f"{heads} heads with {kv_heads} key heads cannot be split evenly over the {parts} "
            f"devices of the mesh axis {tensor_axis!r}"
        )
    return Parallel(mesh, tensor_axis, expert_axis, tensor_axis if kv_heads > 1 else None)
