"""`dequantize`: blocks to floats."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxggml._core import checks
from jaxggml._core.array import METHODS, QuantizedArray
from jaxggml._core.checks import Weights
from jaxggml._core.stack import Stack
from jaxggml._ops.dequantize.operation import Dequantize


def dequantize(w: Weights, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The values of `w`, times its scale. In float32 they equal ggml's."""
    if isinstance(w, QuantizedArray) and w.transposed:
        return dequantize(w.mT, dtype).mT
    checked, dtype = (
        checks.as_weights("dequantize", "w", w),
        checks.as_float_dtype("dequantize", dtype),
    )
    if not isinstance(checked, QuantizedArray):
        return checked.astype(dtype)
    return Dequantize(w=Stack.of(checked), dtype=dtype)()


METHODS["dequantize"] = dequantize
