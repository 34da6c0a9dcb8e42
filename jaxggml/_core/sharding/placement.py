"""Shardings for new arrays. One is given for the values, and serves their blocks and scale."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxggml._core.qtype import QType


def check(what: str, shape: tuple[int, ...], qtype: QType | None, sharding: object) -> None:
    """`what` names the operation and the array."""
    if not isinstance(sharding, Sharding):
        raise TypeError(f"{what} needs a Sharding, such as a NamedSharding, got {sharding!r}")
    if not isinstance(sharding, NamedSharding):
        return
    problem = f"{what} of shape {shape} cannot be split by {sharding.spec}"
    if len(sharding.spec) > len(shape):
        raise ValueError(f"{problem}, which has more axes")
    try:
        part = sharding.shard_shape(shape)
    except ValueError:
        sizes = dict(sharding.mesh.shape)
        raise ValueError(f"{problem}: the mesh {sizes} does not divide it evenly") from None
    if qtype is not None and part[-1] % qtype.block_size:
        raise ValueError(
            f"{problem}: K splits only between {qtype} blocks of {qtype.block_size} values"
        )


def of_scale(sharding: Sharding, shape: tuple[int, ...]) -> Sharding:
    """A scale of `shape` is split like its values, except along axes that it broadcasts over."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    entries = zip(sharding.spec, shape, strict=False)
    return sharding.update(spec=PartitionSpec(*(e if size > 1 else None for e, size in entries)))


def zeros(shape: tuple[int, ...], dtype: Any, sharding: Sharding | None) -> jax.Array:
    """Each device makes its own part, under jit or not, and with `jax.set_mesh` or without."""
    if sharding is None:
        return jnp.zeros(shape, dtype)
    make = jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=sharding)
    # Under an outer jit, out_shardings alone would leave no trace in the type.
    array: jax.Array = jax.device_put(make(shape, dtype), sharding)
    return array
