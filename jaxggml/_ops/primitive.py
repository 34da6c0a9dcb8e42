"""What every operation's primitive shares: pytree operands, lowerings and batching."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla
from jax.sharding import PartitionSpec

from jaxggml import _native

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The native kernels that a lowering may call."""

    platform: str
    path: str

    def call(
        self,
        name: str,
        results: Any,
        *operands: jax.Array,
        in_place: bool = False,
        **attributes: Any,
    ) -> Any:
        """Calls an FFI target. Integer attributes travel as int64, and floats as float32.

        If `in_place`, the first result is the first operand's buffer. XLA copies that beforehand
        if anything else needs it.
        """
        fixed = {
            key: np.float32(value) if isinstance(value, float) else np.int64(value)
            for key, value in attributes.items()
        }
        target: Callable[..., Any] = jax.ffi.ffi_call(
            f"jaxggml_{name}", results, input_output_aliases={0: 0} if in_place else None
        )
        return target(*operands, path=self.path, **fixed)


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
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self._batcher
        for platform in (None, "cpu", "cuda"):
            rule = mlir.lower_fun(functools.partial(self._lower, platform), multiple_results=True)
            mlir.register_lowering(primitive, rule, platform=platform)

    def __call__(self, *operands: Any, **static: Any) -> Result:
        leaves, tree = jax.tree.flatten(operands)
        results = self._primitive.bind(*_vary_together(leaves), tree=tree, **static)
        structure = jax.tree.structure(self._result(*operands, **static))
        result: Result = jax.tree.unflatten(structure, results)
        return result

    def _abstract_eval(self, *avals: Any, tree: Any, **static: Any) -> list[Any]:
        def type_of(result: jax.ShapeDtypeStruct) -> Any:
            # Updating an operand's type keeps its varying axes, which shard_map relies on.
            sharding = avals[0].sharding.update(spec=PartitionSpec(*[None] * result.ndim))
            return avals[0].update(result.shape, result.dtype, weak_type=False, sharding=sharding)

        return list(map(type_of, jax.tree.leaves(self._result(*tree.unflatten(avals), **static))))

    def _lower(self, platform: str | None, *leaves: Any, tree: Any, **static: Any) -> list[Any]:
        operands = tree.unflatten(leaves)
        results = jax.tree.leaves(self._result(*operands, **static))
        if all(result.size == 0 for result in results):
            return [jnp.zeros(result.shape, result.dtype) for result in results]
        return jax.tree.leaves(self._compute(platform, operands, static))

    def _compute(self, platform: str | None, operands: Any, static: dict[str, Any]) -> Result:
        if platform is None:
            return self._plain(*operands, **static)
        _native.warn_if_slow(platform)
        path = _native.path(platform)
        if path == _native.PLAIN or any(leaf.size == 0 for leaf in jax.tree.leaves(operands)):
            return self._plain(*operands, **static)
        return self._native(Kernels(platform, path), *operands, **static)

    def _batcher(
        self, leaves: Sequence[jax.Array], axes: Sequence[int | None], *, tree: Any, **static: Any
    ) -> tuple[list[jax.Array], list[int]]:
        pairs = list(zip(leaves, axes, strict=True))
        size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
        fronted = [leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
        batched = tree.unflatten([axis is not None for axis in axes])
        results = jax.tree.leaves(self._batch(size, batched, *tree.unflatten(fronted), **static))
        return results, [0] * len(results)


def _vary_together(leaves: list[jax.Array]) -> list[jax.Array]:
    """Under shard_map, makes every operand vary over the mesh axes that any of them does."""
    varying = [jax.typeof(leaf).manual_axis_type.varying for leaf in leaves]
    every = frozenset().union(*varying)
    return [
        leaf if own == every else jax.lax.pcast(leaf, tuple(every - own), to="varying")
        for leaf, own in zip(leaves, varying, strict=True)
    ]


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
