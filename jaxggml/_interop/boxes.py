"""Flax's boxes around parameters, whose metadata names a mesh axis for each axis of the array.

Flax applies those names to the leaves in a box. A quantized kernel's leaf is `[..., out, in]`, so
the names must move with the axes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.sharding import PartitionSpec

from jaxggml._core.array import QuantizedArray
from jaxggml._interop.kernel import QuantizedKernel

_NNX_KEYS = ("out_sharding", "sharding_names", "sharding")  # By version, the newest first.


def is_box(node: Any) -> bool:
    """Whether it is NNX's `Variable` or Linen's `Partitioned`."""
    return hasattr(type(node), "get_metadata") or hasattr(type(node), "get_partition_spec")


def with_stored_axes(box: Any, weight: QuantizedArray | QuantizedKernel) -> Any:
    """For a new box that holds `weight` in place of floats."""
    if not hasattr(box, "get_metadata"):
        return dataclasses.replace(box, names=_stored(box.names, weight))
    for key in _NNX_KEYS:
        if isinstance(names := box.get_metadata().get(key), Sequence | PartitionSpec) and names:
            stored = _stored(names, weight)
            box.set_metadata(
                **{key: PartitionSpec(*stored) if isinstance(names, PartitionSpec) else stored}
            )
    return box


def _stored(names: Any, weight: QuantizedArray | QuantizedKernel) -> tuple[Any, ...]:
    if isinstance(weight, QuantizedArray):
        if not weight.transposed:
            return tuple(names)
        leading, inputs = weight.ndim - 2, 1
    else:
        leading, inputs = weight.matrix.ndim - 2, len(weight._in_shape)
    whole = (*names, *[None] * (weight.ndim - len(names)))
    return *whole[:leading], _joined(whole[leading + inputs :]), _joined(whole[leading:][:inputs])


def _joined(names: Sequence[Any]) -> Any:
    """Axes such as heads and their size become one, which splits as the first named one did."""
    return next((name for name in names if name is not None), None)
