"""`dequantize`: blocks to floats."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxggml import _scale
from jaxggml._array import QuantizedArray
from jaxggml._formats.decode import decode
from jaxggml._ops.operands import DType, Stack, Weights, as_float_dtype, as_weights, kernel_dtype
from jaxggml._ops.primitive import Kernels, Operation, merge_batch, with_batch
from jaxggml._sharding import rules, sharded


def dequantize(w: Weights, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The values of `w`, times its scale. In float32 they equal ggml's."""
    if isinstance(w, QuantizedArray) and w.transposed:
        return dequantize(w.mT, dtype).mT
    values: jax.Array = _dequantize(
        as_weights("dequantize", "w", w), as_float_dtype("dequantize", dtype)
    )
    return values


@functools.partial(jax.jit, static_argnums=1, inline=True)
@sharded(rules.dequantize)
def _dequantize(w: QuantizedArray | jax.Array, dtype: DType) -> jax.Array:
    if not isinstance(w, QuantizedArray):
        return w.astype(dtype)
    return dequantize_p(Stack.of(w), dtype=kernel_dtype(dtype)).reshape(w.shape).astype(dtype)


def _result(w: Stack, *, dtype: DType) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(w.shape, dtype)


def _plain(w: Stack, *, dtype: DType) -> jax.Array:
    values = decode(w.data, w.qtype)
    if w.scale is not None:
        values *= _scale.of_values(w.scale, w.shape)
    return values.astype(dtype)


def _native(kernels: Kernels, w: Stack, *, dtype: DType) -> Any:
    if w.qtype.block_size == 1:
        return _plain(w, dtype=dtype)  # A cast, which XLA fuses into its consumer.
    result = _result(w, dtype=dtype)
    return kernels.call("dequantize", result, *jax.tree.leaves(w), type=w.qtype, parts=w.parts())


def _batch(size: int, batched: Any, w: Stack, *, dtype: DType) -> jax.Array:
    w = with_batch(size, batched[0], w)
    values = dequantize_p(merge_batch(w), dtype=dtype)
    return values.reshape(*w.data.shape[:2], *values.shape[1:])


dequantize_p = Operation("dequantize", result=_result, plain=_plain, native=_native, batch=_batch)
