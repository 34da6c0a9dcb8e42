"""What the quantizer reads, whether from a GGUF file or from a checkpoint."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Tensor(NamedTuple):
    """A tensor that is read when it is needed."""

    shape: tuple[int, ...]
    type_id: int
    # One after another, as floats or as rows of blocks. A vector is a matrix of one row.
    matrices: Callable[[], Iterable[NDArray[Any]]]
