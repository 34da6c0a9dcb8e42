"""Fuses above sharding.

On an Explicit mesh, each operation is a `shard_map` of its own. Here they, and the JAX between them
that needs no communication, become one `shard_map`. Its body is then fused as on one device.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from jaxggml._core.jaxprs import bind
from jaxggml._core.plan.steps import Value, View
from jaxggml._core.sharding.mapped import mapped_p, on_each_device
from jaxggml._fuse.elementwise.instructions import REDUCTIONS, is_arithmetic
from jaxggml._fuse.evaluation import Arrays
from jaxggml._fuse.program import Equation, Given, Node, Program
from jaxggml._fuse.schedule import Run, in_runs

Spec = tuple[Any, ...]

# These leave an axis alone if it is split alike, at the same size, in their operands and result.
_ALONG_OTHER_AXES = (
    "slice",
    "concatenate",
    "squeeze",
    "transpose",
    "dynamic_update_slice",
    *REDUCTIONS,
)


def mesh_of(program: Program) -> AbstractMesh | None:
    """The mesh that all of the operations are mapped over, if there is one."""
    meshes = {node.source.params["mapped"].mesh for node in program.nodes if _is_mapped(node)}
    mesh = meshes.pop() if len(meshes) == 1 else None
    return mesh if mesh is not None and mesh.are_all_axes_explicit else None


def evaluate(
    program: Program, mesh: AbstractMesh, arrays: Arrays, fused: Callable[[Callable[[], Any]], Any]
) -> None:
    """`fused(thunk)` evaluates a function of one device's arrays."""
    for item in in_runs(program, _inside(program).__contains__):
        if isinstance(item, Run):
            _map(item.nodes, program, mesh, arrays, fused)
        else:
            arrays.evaluate(item)


def _is_mapped(node: Node) -> bool:
    return node.source.primitive is mapped_p


def _inside(program: Program) -> set[Node]:
    """Work on the arguments alone stays outside if other such work needs it there."""
    later = program.descendants(filter(_is_mapped, program.nodes))
    inside, needed_outside = set[Node](), set[Value]()
    for node in reversed(program.nodes):
        results = {view.value for view in node.results}
        if (
            isinstance(node, Equation)
            and _specs_for(node) is not None
            and not results & needed_outside
        ):
            inside.add(node)
        elif not results & later:
            needed_outside.update(view.value for view in node.operands)
    return inside


def _spec(aval: Any) -> Spec:
    return _padded(aval.sharding.spec, aval.ndim)


def _padded(spec: Any, rank: int) -> Spec:
    entries = (*spec, *[None] * (rank - len(spec)))
    return tuple(e if isinstance(e, tuple) else () if e is None else (e,) for e in entries)


def _specs_for(node: Equation) -> list[Spec] | None:
    """How each operand must be split for each device to compute its part alone, if it can."""
    name, params = node.name, node.params
    types: list[Any] = [atom.aval for atom in node.source.invars]
    if _is_mapped(node):
        return [
            _padded(s, own.ndim) for s, own in zip(params["mapped"].in_specs, types, strict=True)
        ]
    result: Any = node.source.outvars[0].aval if len(node.results) == 1 else None
    if not hasattr(result, "sharding") or any(x.sharding.spec.unreduced for x in (*types, result)):
        return None
    # Within `auto_axes`, as indexing with `out_sharding` is, XLA does the splitting.
    if any(x.sharding.mesh.auto_axes for x in (*types, result)):
        return None
    if is_arithmetic(name) or name == "broadcast_in_dim":
        wanted = []
        for own in types:
            axes = zip(params.get("broadcast_dimensions", range(own.ndim)), own.shape, strict=True)
            wanted.append(tuple(_spec(result)[a] if n == result.shape[a] else () for a, n in axes))
        pairs = (
            p
            for own, new in zip(types, wanted, strict=True)
            for p in zip(_spec(own), new, strict=True)
        )
        return wanted if all(old in ((), new) for old, new in pairs) else None
    return list(map(_spec, types)) if _keeps_splits(node, types, result) else None


def _keeps_splits(node: Equation, types: list[Any], result: Any) -> bool:
    def split_axes(aval: Any) -> Iterator[int]:
        return (axis for axis, names in enumerate(_spec(aval)) if names)

    def sizes(aval: Any) -> dict[Any, int]:
        return {_spec(aval)[axis]: aval.shape[axis] for axis in split_axes(aval)}

    def places(aval: Any) -> dict[Any, int]:
        return {_spec(aval)[axis]: math.prod(aval.shape[:axis]) for axis in split_axes(aval)}

    if node.name == "reshape":
        return node.params["dimensions"] is None and places(types[0]) == places(result)
    if node.name == "rev":
        return not {*split_axes(result)} & {*node.params["dimensions"]}
    if node.name == "scatter":
        (table, indices, values), numbers = types, node.params["dimension_numbers"]
        indexed = {*numbers.scatter_dims_to_operand_dims, *numbers.operand_batching_dims}
        whole = {*split_axes(values)} <= {*numbers.update_window_dims} and not sizes(indices)
        return (
            whole
            and not {*split_axes(table)} & indexed
            and sizes(table) == sizes(values) == sizes(result)
        )
    if node.name not in _ALONG_OTHER_AXES:
        return False
    if node.name == "transpose":
        return _spec(result) == tuple(_spec(types[0])[axis] for axis in node.params["permutation"])
    same_axes = node.name in ("squeeze", *REDUCTIONS) or all(
        _spec(x) == _spec(result) for x in types if x.ndim
    )
    return same_axes and all(sizes(own) == sizes(result) for own in types if own.ndim)


def _map(
    nodes: list[Node],
    program: Program,
    mesh: AbstractMesh,
    outer: Arrays,
    fused: Callable[..., Any],
) -> None:
    members, made = set(nodes), {view.value: node for node in nodes for view in node.results}
    read = dict.fromkeys(view.value for node in nodes for view in node.operands)
    # Numbers stay constants inside, where the patterns look for them.
    inputs = [
        v for v in read if v not in made and not (isinstance(v, Given) and v.number is not None)
    ]
    outputs = {
        view.value: var.aval
        for node in nodes
        for view, var in zip(node.results, node.source.outvars, strict=True)
        if any(user not in members for user in program.users.get(view.value, ()))
    }

    def body(*parts: jax.Array) -> list[jax.Array]:
        local = Arrays()
        local.known.update(zip(inputs, parts, strict=True))
        for node in nodes:
            assert isinstance(node, Equation)
            local.keep(node.results, _on_device(node, local, mesh))
        return [local.of(value) for value in outputs]

    with jax.sharding.use_abstract_mesh(mesh):
        given = [outer.of(value) for value in inputs]
        results = on_each_device(
            lambda *parts: fused(lambda: body(*parts)),
            *given,
            in_specs=tuple(PartitionSpec(*jax.typeof(x).sharding.spec) for x in given),
            out_specs=[PartitionSpec(*aval.sharding.spec) for aval in outputs.values()],  # type: ignore[attr-defined]
            check_vma=False,  # The types were checked when the function was traced.
        )
    outer.known.update(zip(outputs, results, strict=True))


def _on_device(node: Equation, local: Arrays, mesh: AbstractMesh) -> list[jax.Array]:
    def part_size(size: int, names: Spec) -> int:
        return size // math.prod(mesh.shape[name] for name in names)

    def part(view: View, aval: Any, wanted: Spec) -> Any:
        x = local.typed(view.reshape(tuple(map(part_size, aval.shape, _spec(aval)))))
        for axis, (old, new) in enumerate(zip(_spec(aval), wanted, strict=True)):
            if new and not old:  # Each device has all of it, and takes its slice.
                size = part_size(aval.shape[axis], new)
                x = lax.dynamic_slice_in_dim(x, size * lax.axis_index(new), size, axis)
        return x

    types = (atom.aval for atom in node.source.invars)
    operands = list(map(part, node.operands, types, _specs_for(node) or ()))
    if _is_mapped(node):
        return list(node.params["mapped"].local(*operands))
    result: Any = node.source.outvars[0].aval
    shape = tuple(map(part_size, result.shape, _spec(result)))
    changes = {"sharding": None, "out_sharding": None, "shape": shape, "new_sizes": shape}
    if node.name == "slice":
        limits = zip(node.params["limit_indices"], _spec(result), strict=True)
        changes["limit_indices"] = tuple(part_size(limit, names) for limit, names in limits)
    return bind(node.source, operands, **{k: v for k, v in changes.items() if k in node.params})
