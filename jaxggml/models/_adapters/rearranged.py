"""Takes an adapter through the changes that turn a checkpoint's matrix into GGUF's.

An architecture states those changes for whole matrices: it may permute, split or transpose them.
Applying them to the numbers of a matrix's rows and columns shows where each of those goes, and the
adapter's two factors then follow, without ever being multiplied.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxggml.models._adapters.joined import Pair
from jaxggml.models._conversion import Conversion, Stored
from jaxggml.models._conversion.names import changed
from jaxggml.models._conversion.stored import Array


class Origin(NamedTuple):
    """Where one of GGUF's matrices, or a stack of them, has its values from."""

    matrices: Array  # [...]
    rows: Array  # [..., out]: the checkpoint's rows or, if it is transposed, its columns.
    columns: Array  # [..., in]
    is_transposed: bool

    def adapter(self, down: Array, up: Array) -> Pair:
        """From the factors of the checkpoint's matrix, which have an axis for its stack."""
        if self.is_transposed:
            down, up = up.mT, down.mT
        matrices = self.matrices[..., None]
        return down.mT[matrices, self.columns].mT, up[matrices, self.rows]


def origins(conversion: Conversion, name: str, shape: tuple[int, ...]) -> dict[str, Origin]:
    """For the tensor of this shape that GGUF calls `name`, before its changes."""

    def traced(numbers: Array) -> dict[str, Array]:
        whole = Stored(shape, "I32", lambda: np.broadcast_to(numbers, shape))
        return {own: part.read() for own, part in changed(name, whole, conversion).items()}

    axes = np.indices(shape, np.int32, sparse=True)
    stack = axes[0] if len(shape) > 2 else np.zeros((1, 1), np.int32)
    matrices, rows, columns = map(traced, (stack, *axes[-2:]))
    return {own: _origin(own, matrices[own], rows[own], columns[own]) for own in rows}


def _origin(name: str, matrices: Array, rows: Array, columns: Array) -> Origin:
    def is_constant(numbers: Array, axis: int) -> bool:
        # Most changes give views, in which a stride of 0 saves comparing a whole stack.
        return not numbers.strides[axis] or bool((numbers == numbers.take([0], axis)).all())

    are_numbers = rows.ndim > 1 and rows.dtype == np.int32
    if are_numbers and is_constant(matrices, -1) and is_constant(matrices, -2):
        for is_transposed, (first, second) in enumerate([(rows, columns), (columns, rows)]):
            if is_constant(first, -1) and is_constant(second, -2):
                return Origin(
                    matrices[..., 0, 0], first[..., 0], second[..., 0, :], bool(is_transposed)
                )
    raise ValueError(f"the architecture changes {name} in a way that an adapter cannot follow")
