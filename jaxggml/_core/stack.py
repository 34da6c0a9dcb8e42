"""`Stack`: the form in which operations take weights, tables and caches."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml._core.array import QuantizedArray
from jaxggml._core.qtype import FLOAT_DTYPES, QType

DType = np.dtype[Any]
Table = QuantizedArray | jax.Array

FLOAT32: DType = np.dtype(np.float32)
_KERNEL_FLOATS = {dtype: qtype for qtype, dtype in FLOAT_DTYPES.items()}
_STORED_FLOATS = {**_KERNEL_FLOATS, np.dtype(jnp.float8_e4m3fn): QType.F8_E4M3}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """Matrices of N rows and K columns, in blocks or as floats.

    Attributes:
        data: `[..., N, row_bytes]`, or floats `[..., N, K]`, which have a gradient.
        scale: `[..., n, c]`; see scales.py.
        bias: `[..., N]` or `[N]`, which a product adds to its results.
        qtype: None for a float type that ggml lacks, such as float64.
    """

    data: jax.Array
    scale: jax.Array | None
    bias: jax.Array | None
    qtype: QType | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, w: Table, bias: jax.Array | None = None) -> Stack:
        if isinstance(w, QuantizedArray):
            return cls(w.data, w.scale, bias, w.qtype)
        return cls(w, None, bias, _STORED_FLOATS.get(w.dtype))

    @property
    def format(self) -> QType:
        """The format that kernels read it in: its own, or F32 if ggml lacks its type."""
        return QType.F32 if self.qtype is None else self.qtype

    @property
    def shape(self) -> tuple[int, ...]:
        """Counted in values."""
        *leading, width = self.data.shape
        if self.format.is_quantized:
            width = width // self.format.block_bytes * self.format.block_size
        return *leading, width

    def folded(self) -> Stack:
        """With exactly one leading axis: `[G, N, K]`."""
        data, bias = fold(self.data), self.bias
        if bias is not None:
            bias = jnp.broadcast_to(bias, self.shape[:-1]).reshape(data.shape[:2])
        return Stack(data, None if self.scale is None else fold(self.scale), bias, self.qtype)

    def narrowed(self) -> Stack:
        """With float32 in place of floats that no kernel reads."""
        data = self.data.astype(FLOAT32) if self.qtype is None else self.data
        bias = None if self.bias is None else narrowed(self.bias)
        return Stack(data, self.scale, bias, self.format)

    def as_bytes(self) -> Stack:
        """With FP8 floats viewed as bytes, which XLA moves without widening them."""
        if self.data.dtype != jnp.float8_e4m3fn:
            return self
        return dataclasses.replace(self, data=self.data.view(jnp.uint8))


def with_data(w: Table, data: jax.Array) -> Table:
    """`w` after an operation has written to its blocks."""
    return QuantizedArray(data, w.qtype, w.scale) if isinstance(w, QuantizedArray) else data


def fold(x: jax.Array) -> jax.Array:
    """`x` as a stack of matrices, `[G, N, K]`."""
    return x.reshape(math.prod(x.shape[:-2]), *(1, *x.shape)[-2:])


def kernel_dtype(dtype: DType) -> DType:
    """The type that kernels read or write for `dtype`: itself if they can, or else float32."""
    return dtype if is_kernel_float(dtype) else FLOAT32


def is_kernel_float(dtype: DType) -> bool:
    return dtype in _KERNEL_FLOATS


def narrowed(x: jax.Array) -> jax.Array:
    return x.astype(kernel_dtype(x.dtype))
