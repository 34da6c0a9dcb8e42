"""A checkpoint's tensor, and the ways that GGUF's layouts differ from transformers'."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Stored(NamedTuple):
    """It is read when it is needed."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Array]

    def changed(
        self, change: Callable[[Array], Array], shape: tuple[int, ...] | None = None
    ) -> Stored:
        """With its values rearranged, into the same shape or another."""
        return Stored(
            self.shape if shape is None else shape, self.dtype, lambda: change(self.read())
        )

    def computed(self, function: Callable[[Array], Array]) -> Stored:
        """With a function of each value, in float32."""
        dtype = "F32" if self.dtype in ("F16", "BF16") else self.dtype
        return Stored(self.shape, dtype, lambda: function(self.read().astype(np.float32)))


def halves(both: Stored, kind: str) -> dict[str, Stored]:
    """The gate's rows, and then those of the other matrix."""
    *leading, rows, columns = both.shape
    half, odd = (*leading, rows // 2, columns), (*leading, rows - rows // 2, columns)
    return {
        f"ffn_gate{kind}.weight": both.changed(lambda x: x[..., : rows // 2, :], half),
        f"ffn_up{kind}.weight": both.changed(lambda x: x[..., rows // 2 :, :], odd),
    }


def interleave_halves(weight: Array, head_size: int) -> Array:
    """Puts the two rows that RoPE rotates together side by side."""
    pairs = weight.reshape(-1, 2, head_size // 2, *weight.shape[1:])
    return pairs.swapaxes(1, 2).reshape(weight.shape)
