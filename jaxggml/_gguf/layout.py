"""What reading and writing agree on: limits, tensor types and tensor sizes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxggml._core.qtype import FLOAT_DTYPES, QType

MAX_DIMENSIONS = 4
# These bound the memory and time that a damaged header can cost, however large its file.
MAX_HEADER_BYTES = 2**28
MAX_HEADER_ENTRIES = 2**22
MAX_NESTING = 16

# By ggml's type id.
QUANTIZED_TYPES = {int(qtype): qtype for qtype in QType if qtype.is_quantized}
PLAIN_DTYPES: dict[int, np.dtype[Any]] = {
    **{int(qtype): dtype for qtype, dtype in FLOAT_DTYPES.items()},
    24: np.dtype(np.int8),
    25: np.dtype(np.int16),
    26: np.dtype(np.int32),
    27: np.dtype(np.int64),
    28: np.dtype(np.float64),
}


class GGUFError(ValueError):
    """A file, or one tensor in it, cannot be read. The message gives the path and the cause."""


@dataclass(frozen=True)
class TensorInfo:
    """A tensor as a header describes it. The shape counts values, in NumPy's order."""

    name: str
    type_id: int
    shape: tuple[int, ...]

    @property
    def qtype(self) -> QType | None:
        """The block format, or None for a plain or unknown type."""
        return QUANTIZED_TYPES.get(self.type_id)

    @property
    def type_problem(self) -> str | None:
        """Why the type and shape give no size, if they don't."""
        if self.type_id in PLAIN_DTYPES:
            return None
        if self.qtype is None:
            return f"has type id {self.type_id}, which is unknown or not supported"
        if not self.shape or self.shape[-1] % self.qtype.block_size:
            return (
                f"has shape {self.shape}, whose rows are not whole {self.qtype.name} blocks "
                f"of {self.qtype.block_size} values"
            )
        return None

    @property
    def data_dtype(self) -> np.dtype[Any]:
        return PLAIN_DTYPES[self.type_id] if self.qtype is None else np.dtype(np.uint8)

    @property
    def data_shape(self) -> tuple[int, ...]:
        if self.qtype is None:
            return self.shape
        return (*self.shape[:-1], self.qtype.row_bytes(self.shape[-1]))

    @property
    def nbytes(self) -> int:
        return math.prod(self.data_shape) * self.data_dtype.itemsize


def round_up(size: int, alignment: int) -> int:
    return size + -size % alignment
