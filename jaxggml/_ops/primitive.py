"""What every operation's primitive shares: pytree operands, lowerings and batching."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla
from jax.sharding import PartitionSpec

from jaxggml import _native
from jaxggml._ops.operands import as_blocks
from jaxggml._sharding import over_batch, vary_together, warning_of_gathers

Result = TypeVar("Result")

OPERATIONS: dict[Primitive, Operation[Any]] = {}


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The native kernels that a lowering may call."""

    platform: str
    path: str

    def call(
        self, name: str, results: Any, *operands: jax.Array, in_place: int = 0, **attributes: Any
    ) -> Any:
        """Calls an FFI target.

        The first `in_place` results are the buffers of as many operands. XLA copies such an operand
        beforehand if anything else needs it.
        """
        return self.target(name, results, in_place)(*operands, **self.typed(attributes))

    def target(self, name: str, results: Any, in_place: int) -> Callable[..., Any]:
        """The same as a function, which takes its attributes as they are."""
        function: Callable[..., Any] = jax.ffi.ffi_call(
            f"jaxggml_{name}", results, input_output_aliases={i: i for i in range(in_place)}
        )

        def call(*operands: jax.Array, **attributes: Any) -> Any:
            updated = operands[:in_place]
            if self.platform == "cuda" and updated:
                # In a loop, XLA may otherwise let them share a buffer with an equal operand.
                updated = jax.lax.optimization_barrier(updated)
            return function(*updated, *operands[in_place:], **attributes)

        return call

    def typed(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """A call's attributes for XLA: integers as int64, floats as float32, and the path."""
        numbers = {
            key: np.float32(value) if isinstance(value, float) else np.int64(value)
            for key, value in attributes.items()
        }
        return {**numbers, "path": self.path}


def workspace(size: int) -> jax.ShapeDtypeStruct:
    """A result that stands for uninitialised scratch."""
    return jax.ShapeDtypeStruct((size,), jnp.uint8)


def presence(optional: Iterable[object]) -> int:
    """A bit for each operand that is not None, as `Presence` in ffi/handlers/buffers.h reads it."""
    return sum(1 << i for i, operand in enumerate(optional) if operand is not None)


class Operation(Generic[Result]):
    """A primitive whose operands and result are pytrees, and whose keywords are static.

    Each rule takes the operands and keywords as the caller gave them.

    Args:
        result: Gives the result's shape and type.
        plain: Computes the result in plain JAX.
        native: Computes it with the `Kernels` in its first argument, on CPU or CUDA.
        batch: Computes it, batch axis first, for operands that have their batch axis first if
            they have one. Its first two arguments are the batch size and a tree of booleans that
            marks those operands.
    """

    def __init__(
        self,
        name: str,
        *,
        result: Callable[..., Any],
        plain: Callable[..., Result],
        native: Callable[..., Result],
        batch: Callable[..., Result],
    ) -> None:
        self._result, self._plain, self._native, self._batch = result, plain, native, batch
        self._primitive = primitive = Primitive(f"jaxggml_{name}")
        OPERATIONS[primitive] = self
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self._batcher
        for platform in (None, "cpu", "cuda"):
            lower = functools.partial(self.lower, platform, Kernels)
            rule = warning_of_gathers(name, mlir.lower_fun(lower))
            mlir.register_lowering(primitive, rule, platform=platform)

    def __call__(self, *operands: Any, **static: Any) -> Result:
        leaves, tree = jax.tree.flatten(operands)
        results = self._primitive.bind(*vary_together(leaves), tree=tree, **static)
        structure = jax.tree.structure(self._result(*operands, **static))
        result: Result = jax.tree.unflatten(structure, results)
        return result

    def lower(
        self, platform: str | None, caller: type[Kernels], *leaves: Any, tree: Any, **static: Any
    ) -> list[Any]:
        """Computes the primitive's results as `platform` does."""
        operands = as_blocks(tree.unflatten(leaves))
        results = jax.tree.leaves(self._result(*operands, **static))
        if all(result.size == 0 for result in results):
            return [jnp.zeros(result.shape, result.dtype) for result in results]
        if platform is not None:
            _native.warn_if_slow(platform)
            path = _native.path(platform)
            if path != _native.PLAIN and all(leaf.size for leaf in leaves):
                return jax.tree.leaves(self._native(caller(platform, path), *operands, **static))
        return jax.tree.leaves(self._plain(*operands, **static))

    def _abstract_eval(self, *avals: Any, tree: Any, **static: Any) -> list[Any]:
        results = self._result(*tree.unflatten(avals), **static)
        return result_types(avals[0], jax.tree.leaves(results))

    def _batcher(
        self, leaves: Sequence[jax.Array], axes: Sequence[int | None], *, tree: Any, **static: Any
    ) -> tuple[list[jax.Array], list[int]]:
        pairs = list(zip(leaves, axes, strict=True))
        fronted = [leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
        marks = [axis is not None for axis in axes]

        def batch(*leaves: jax.Array) -> list[jax.Array]:
            size, batched = leaves[marks.index(True)].shape[0], tree.unflatten(marks)
            return jax.tree.leaves(self._batch(size, batched, *tree.unflatten(leaves), **static))

        results = over_batch(self._primitive.name, batch, fronted, marks)
        return results, [0] * len(results)


def result_types(operand: Any, results: Iterable[jax.ShapeDtypeStruct]) -> list[Any]:
    """Made by updating an operand's type, to keep its varying axes, which shard_map relies on."""

    def type_of(result: jax.ShapeDtypeStruct) -> Any:
        sharding = operand.sharding.update(spec=PartitionSpec(*[None] * result.ndim))
        return operand.update(result.shape, result.dtype, weak_type=False, sharding=sharding)

    return list(map(type_of, results))


def with_batch(size: int, batched: Any, operands: Any) -> Any:
    """Gives the batch axis to the operands that lack it."""

    def spread(has_batch: bool, leaf: jax.Array) -> jax.Array:
        return leaf if has_batch else jnp.broadcast_to(leaf, (size, *leaf.shape))

    return jax.tree.map(spread, batched, operands)


def merge_batch(operands: Any) -> Any:
    """Folds the batch axis into the axis that follows it."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), operands)


def map_batch(function: Callable[..., Result], batched: Any, operands: Any) -> Result:
    """Calls `function` once for each element of the batch, so that no operand is broadcast."""
    marks, (leaves, tree) = jax.tree.leaves(batched), jax.tree.flatten(operands)

    def one(slices: list[jax.Array | None]) -> Result:
        chosen = [leaf if s is None else s for s, leaf in zip(slices, leaves, strict=True)]
        return function(*jax.tree.unflatten(tree, chosen))

    mapped = [leaf if mark else None for leaf, mark in zip(leaves, marks, strict=True)]
    result: Result = jax.lax.map(one, mapped)
    return result
