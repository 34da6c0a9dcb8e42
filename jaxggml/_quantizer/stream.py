"""A model's tensors on their way from one file to another, a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxggml._core.array import QuantizedArray
from jaxggml._core.qtype import QType
from jaxggml._gguf.layout import TensorInfo
from jaxggml._gguf.scales import find_scales, scale_problem
from jaxggml._gguf.sources import Chunks
from jaxggml._gguf.splits import open_model
from jaxggml._ops.quantize import quantize
from jaxggml._quantizer.imatrix import Imatrix
from jaxggml._quantizer.tensor import Tensor

# Enough for the threads of a large machine, and few enough that Ctrl-C is prompt.
_SLAB_VALUES = 1 << 22
# Block formats go by F16's, which is the type of their scales.
_LARGEST = {QType.F32: math.inf, QType.BF16: 3.3895e38, QType.F16: 65504.0}


def read_gguf(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    metadata, stored = open_model(str(path))
    for tensor in stored.values():
        tensor.check()
    return metadata, {
        n: Tensor(t.info.shape, t.info.type_id, t.matrices) for n, t in stored.items()
    }


class Stream:
    """What `write_gguf` needs to write `tensors`, those in `changes` with their new types.

    Attributes:
        progress: Called with the count of each few values that have been written.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], changes: Mapping[str, QType], imatrix: Imatrix | None
    ) -> None:
        self._tensors, self._changes = tensors, changes
        self.progress: Callable[[int], object] = lambda values: None
        self.importances = {
            name: importance
            for name in changes
            if imatrix and (importance := imatrix.importance(name, tensors[name].shape)) is not None
        }
        originals = [TensorInfo(name, t.type_id, t.shape) for name, t in tensors.items()]
        self._scales, spent = {}, set()
        for weight, scale in find_scales(originals).items():
            # Blocks are decoded with their scale. Beside floats, it stays and means the same.
            if weight.name in changes and weight.qtype is not None:
                if problem := scale_problem(weight, scale):
                    raise ValueError(f"{weight.name} {problem}")
                self._scales[weight.name] = tensors[scale.name]
                spent |= {scale.name, scale.name.removesuffix("scale") + "input_scale"}
        self.infos = [
            TensorInfo(info.name, int(changes.get(info.name, info.type_id)), info.shape)
            for info in originals
            if info.name not in spent
        ]

    def contents(self) -> Iterator[Chunks]:
        return (self._chunks(info.name) for info in self.infos)

    def _chunks(self, name: str) -> Iterator[NDArray[np.uint8]]:
        tensor = self._tensors[name]
        if not math.prod(tensor.shape):
            return
        columns = math.prod(tensor.shape[-1:])
        step = max(_SLAB_VALUES // columns, 1)
        for index, matrix in enumerate(tensor.matrices()):
            for first in range(0, len(matrix), step):
                rows = matrix[first : first + step]
                data = self._convert(name, index, rows) if tensor.type_id in set(QType) else rows
                yield np.ascontiguousarray(data).reshape(-1).view(np.uint8)
                self.progress(len(rows) * columns)

    def _convert(self, name: str, matrix: int, rows: NDArray[Any]) -> NDArray[Any]:
        """Rows that stay as they are get checked too."""
        before, after = QType(self._tensors[name].type_id), self._changes.get(name)
        values = QuantizedArray(rows, before).dequantize() if before.is_quantized else rows
        values = np.asarray(values).astype(np.float32)
        if name in self._scales:
            factors = np.ravel(list(self._scales[name].matrices()))
            values *= factors[matrix % len(factors)]
        if not np.isfinite(peak := np.abs(values).max()):
            raise ValueError(f"{name} has a value that is not finite")
        if after is None:
            return rows
        if peak > _LARGEST.get(after, _LARGEST[QType.F16]):
            raise ValueError(f"{name} has the value {peak:g}, which is too large for {after}")
        importance = self.importances[name][matrix] if name in self.importances else None
        result = quantize(values, after, importance=importance)
        return np.asarray(result.data if isinstance(result, QuantizedArray) else result)
