"""`empty_cache`: zeros for `set_rows` to fill."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Sharding
from jax.typing import ArrayLike

from jaxggml._core.array import QuantizedArray
from jaxggml._core.qtype import FLOAT_DTYPES, QType
from jaxggml._core.sharding import placement
from jaxggml._core.symbolic import is_symbolic
from jaxggml._ops.quantize import check_writable


def empty_cache(
    shape: Sequence[int],
    qtype: QType | str,
    *,
    scale: ArrayLike | None = None,
    sharding: Sharding | None = None,
) -> QuantizedArray | jax.Array:
    """Zeros in buffers of their own, which can be donated.

    Args:
        shape: Counted in values, such as `[B, S, Hkv, D]`.
        qtype: F8_E4M3, Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, IQ4_NL or MXFP4, or for a plain array, F32,
            F16 or BF16.
        scale: As for `QuantizedArray`. Without it there is none, so FP8 saturates at 448.
        sharding: Where the values go. The scale is split to match.
    """
    try:
        sizes = tuple(size if is_symbolic(size) else operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"empty_cache: shape must be static integers, got {shape!r}") from None
    if len(sizes) < 2 or any(size < 0 for size in sizes):
        raise ValueError(f"empty_cache: shape needs two sizes or more, none negative, got {sizes}")
    qtype = QType(qtype)
    check_writable("empty_cache", sizes, qtype, scale)
    if sharding is not None:
        placement.check("empty_cache: a cache", sizes, qtype, sharding)
    if not qtype.is_quantized:
        return placement.zeros(sizes, FLOAT_DTYPES[qtype], sharding)
    # Zero bytes decode to zeros in every format that can be written.
    data = placement.zeros((*sizes[:-1], qtype.row_bytes(sizes[-1])), jnp.uint8, sharding)
    own_scale = None if scale is None else jnp.array(scale, jnp.float32, copy=True)
    cache = QuantizedArray(data, qtype, own_scale)
    if sharding is None or cache.scale is None:
        return cache
    placed = jax.device_put(cache.scale, placement.of_scale(sharding, cache.scale.shape))
    return QuantizedArray(data, qtype, placed)
