"""`QuantizedKernel`: a quantized matrix with the shape of a multi-head Flax kernel."""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey
from jax.typing import DTypeLike

from jaxggml._core.array import QuantizedArray


class QuantizedKernel:
    """Values `[*leading, *in_shape, *out_shape]` for `quantized`, in blocks along the inputs.

    Args:
        matrix: `[*leading, N, K]`, as `mul_mat` takes it.
        in_shape: The axes that K splits into.
        out_shape: The axes that N splits into.
    """

    __slots__ = ("_in_shape", "_matrix", "_out_shape")

    def __init__(
        self, matrix: QuantizedArray, in_shape: Sequence[int], out_shape: Sequence[int]
    ) -> None:
        if not isinstance(matrix, QuantizedArray) or matrix.transposed:
            raise TypeError(f"QuantizedKernel: needs a QuantizedArray without .T, got {matrix!r}")
        self._matrix = matrix
        self._in_shape = tuple(map(operator.index, in_shape))
        self._out_shape = tuple(map(operator.index, out_shape))
        sizes = math.prod(self._out_shape), math.prod(self._in_shape)
        if matrix.shape[-2:] != sizes or min(self.shape, default=0) < 0:
            raise ValueError(
                f"QuantizedKernel: in_shape {self._in_shape} and out_shape {self._out_shape} "
                f"do not fit a matrix (out, in) of shape {matrix.shape}"
            )

    @property
    def matrix(self) -> QuantizedArray:
        return self._matrix

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._matrix.shape[:-2], *self._in_shape, *self._out_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The values as a plain array."""
        return self._matrix.mT.dequantize(dtype).reshape(self.shape)

    def __repr__(self) -> str:
        return f"QuantizedKernel({self._matrix!r}, {self._in_shape}, {self._out_shape})"


def _flatten_with_keys(kernel: QuantizedKernel) -> tuple[list[tuple[Any, Any]], Any]:
    return [(GetAttrKey("matrix"), kernel._matrix)], (kernel._in_shape, kernel._out_shape)


def _unflatten(static: Any, children: Iterable[Any]) -> QuantizedKernel:
    kernel = object.__new__(QuantizedKernel)
    kernel._in_shape, kernel._out_shape = static
    (kernel._matrix,) = children
    return kernel


jax.tree_util.register_pytree_with_keys(QuantizedKernel, _flatten_with_keys, _unflatten)
jax.export.register_pytree_node_serialization(
    QuantizedKernel,
    serialized_name="jaxggml.QuantizedKernel",
    serialize_auxdata=lambda shapes: json.dumps(shapes).encode(),
    deserialize_auxdata=lambda text: tuple(map(tuple, json.loads(text))),
)


def is_quantized(node: object) -> bool:
    return isinstance(node, QuantizedArray | QuantizedKernel)
