"""Warnings for operations whose operands XLA may gather."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jaxggml._core.sharding.split import mesh_of


def warning_of_gathers(
    op: str, lowering: Callable[..., Any], applies: Callable[..., bool] = lambda **params: True
) -> Callable[..., Any]:
    """Only a lowering can tell: shardings on Auto axes may leave no trace in the types.

    `applies` takes the primitive's parameters.
    """

    def lower(ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
        if _is_left_to_xla(ctx.module_context.axis_context, ctx.avals_in) and applies(**params):
            warnings.warn(
                f"jaxggml: {op} is in a program for several devices, on Auto mesh axes or on none. "
                "XLA cannot partition it, and gathers any split operand onto every device. Use "
                "Explicit axes, as jax.make_mesh and jax.set_mesh give, or jax.shard_map.",
                stacklevel=2,
            )
        return lowering(ctx, *args, **params)

    return lower


def _is_left_to_xla(context: Any, avals: Iterable[Any]) -> bool:
    mesh = mesh_of(aval.sharding for aval in avals)
    if mesh.explicit_axes and not mesh.auto_axes:
        return False  # Whatever was split is in a shard_map by now.
    if hasattr(context, "manual_axes"):  # Inside shard_map.
        mesh = context.mesh
        manual = {*context.manual_axes, *mesh.manual_axes}
        return any(size > 1 and axis not in manual for axis, size in mesh.shape.items())
    return getattr(context, "num_devices", 1) > 1


def warn_if_nested(op: str, mesh: AbstractMesh, arrays: Iterable[jax.Array]) -> None:
    split = any(any(jax.typeof(array).sharding.spec) for array in arrays)
    if split and mesh.manual_axes and jax.__version_info__ < (0, 11):
        warnings.warn(
            f"jaxggml: {op} has split operands inside a shard_map over only {mesh.manual_axes}, "
            "as vmap of grad also makes. JAX 0.10 gathers the inputs of such a shard_map along the "
            "other axes. Use JAX 0.11 or newer, or a shard_map over all axes.",
            stacklevel=2,
        )
