"""An adapter is a pair `(down, up)`, whose product `up @ down` adds to a matrix or a stack."""

from __future__ import annotations

import functools
import math
import numbers
import zlib
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxggml.models import _checks
from jaxggml.models._structure import Shapes
from jaxggml.models.layers._source import Adapter

Adapters = Mapping[str, tuple[ArrayLike, ArrayLike]]


def init_adapters(key: jax.Array, shapes: Shapes, rank: int) -> dict[str, Adapter]:
    """Float32 adapters to start training from, which change nothing yet.

    As in PEFT, `down` is uniform within `±1 / sqrt(in)`, and `up` is zero.

    Args:
        key: From `jax.random.key`. A name gets the same values whatever the other names are.
        shapes: Any of the entries of `model.adapter_shapes()`.
        rank: The inner size of each.
    """
    rank = _checks.integer("rank", rank, 1)
    return {
        name: _new(key, jnp.uint32(zlib.crc32(name.encode())), tuple(shape), rank)
        for name, shape in shapes.items()
    }


@functools.partial(jax.jit, static_argnums=(2, 3))
def _new(key: jax.Array, number: jax.Array, shape: tuple[int, ...], rank: int) -> Adapter:
    *stack, rows, columns = shape
    own, bound = jax.random.fold_in(key, number), columns**-0.5
    down = jax.random.uniform(own, (*stack, rank, columns), jnp.float32, -bound, bound)
    return down, jnp.zeros((*stack, rows, rank), jnp.float32)


def checked(adapters: Adapters, shapes: Shapes, scale: ArrayLike = 1.0) -> dict[str, Adapter]:
    """The adapters as arrays, with `scale` multiplied into each `up`."""
    if not isinstance(adapters, Mapping):
        raise TypeError(f"adapters must map names to (down, up), not be {adapters!r:.60}")
    is_number = isinstance(scale, numbers.Real) and math.isfinite(scale)
    if not (is_number or (isinstance(scale, jax.Array) and scale.ndim == 0)):
        raise ValueError(f"scale must be one finite number, not {scale!r:.60}")
    pairs = {name: _checked(name, pair, shapes) for name, pair in adapters.items()}
    if is_number and scale == 1:
        return pairs
    return {name: (down, (up * scale).astype(up.dtype)) for name, (down, up) in pairs.items()}


def _checked(name: str, pair: tuple[ArrayLike, ArrayLike], shapes: Shapes) -> Adapter:
    if name not in shapes:
        raise ValueError(f"{name!r} takes no adapter: adapter_shapes() lists those that do")
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise TypeError(f"the adapter of {name} must be a pair (down, up), not {pair!r:.60}")
    down, up = (_checks.floats(f"the adapter of {name}", x) for x in pair)
    check_shapes(name, down.shape, up.shape, shapes[name])
    return down, up


def check_shapes(
    name: str, down: tuple[int, ...], up: tuple[int, ...], matrix: tuple[int, ...]
) -> None:
    *stack, rows, columns = matrix
    rank = up[-1] if up else 0
    if (down, up) != ((*stack, rank, columns), (*stack, rows, rank)):
        first = "".join(f"{size}, " for size in stack)
        raise ValueError(
            f"the adapter of {name} must be [{first}rank, {columns}] and [{first}{rows}, rank], "
            f"got {down} and {up}"
        )


def summed(first: Adapter, second: Adapter) -> Adapter:
    """One adapter that does what both do. Its rank is the sum of theirs."""
    downs, ups = zip(first, second, strict=True)
    return jnp.concatenate(downs, -2), jnp.concatenate(ups, -1)
