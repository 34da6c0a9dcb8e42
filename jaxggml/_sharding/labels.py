"""Gives labels to arrays, to quantized arrays and to the weights of a product."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from jaxggml._array import QuantizedArray
from jaxggml._qtype import QType
from jaxggml._scale import TILE
from jaxggml._sharding.layout import Grain, Label, Operand

if TYPE_CHECKING:
    from jaxggml._ops.product import Fused


def numbered(kind: str, count: int) -> tuple[str, ...]:
    return tuple(f"{kind} {i}" for i in range(count))


def unless_one(shape: Sequence[int], labels: Sequence[Label]) -> tuple[Label, ...]:
    """The labels of a shape that broadcasts: the last ones, and none for an axis of size 1."""
    pairs = zip(shape, labels[len(labels) - len(shape) :], strict=True)
    return tuple(None if size == 1 else label for size, label in pairs)


def broadcast(name: str, x: jax.Array | None, labels: Sequence[Label]) -> Operand | None:
    return None if x is None else Operand(unless_one(x.shape, labels), name, x)


def each(name: str, x: QuantizedArray | jax.Array | None, labels: Sequence[Label]) -> Any:
    """`x` with an `Operand` in place of each array."""
    if isinstance(x, QuantizedArray):
        leaves = blocks(name, x.data, x.scale, x.qtype, x.shape, labels)
        return jax.tree.unflatten(jax.tree.structure(x), jax.tree.leaves(leaves))
    return None if x is None else Operand(tuple(labels), name, x)


def blocks(
    name: str,
    data: jax.Array,
    scale: jax.Array | None,
    qtype: QType,
    shape: tuple[int, ...],
    labels: Sequence[Label],
) -> tuple[Operand, Operand | None]:
    """For values of `shape` that are, or are to be, in blocks."""
    size = qtype.block_size
    grains = [Grain(labels[-1], shape[-1], size, f"{qtype} blocks of {size} values")]
    if scale is not None:
        for label, count, factors in zip(labels, shape, scale.shape, strict=True):
            if factors not in (1, count):
                grains.append(Grain(label, count, TILE, f"scale tiles of {TILE} values"))
    return (
        Operand(tuple(labels), name, data, tuple(grains)),
        broadcast(f"{name}'s scale", scale, labels),
    )


def fused(name: str, weights: Fused, labels: Sequence[Label]) -> Any:
    def bias(name: str, x: jax.Array | None) -> Any:
        return None if x is None else each(name, x, labels[-1 - x.ndim : -1])

    return dataclasses.replace(
        weights,
        w=each(name, weights.w, labels),
        bias=bias(f"{name}'s bias", weights.bias),
        gate=each("gate", weights.gate, labels),
        gate_bias=bias("gate_bias", weights.gate_bias),
    )
