"""The constants of rotary position embeddings, as a file gives them."""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from jaxggml.models._settings import Settings


@dataclasses.dataclass(frozen=True)
class Rope:
    base: float
    halves: bool  # Whether a head's two halves pair up, or neighbours.
    stretch: float = 1.0
    gain: float = 1.0  # Multiplies queries and keys alike.
    ramp: tuple[int, int] | None = None  # YaRN: the pairs over which the stretch sets in.

    def frequencies(self, head_size: int) -> NDArray[np.float64]:
        """Each pair's radians per position."""
        pairs = np.arange(head_size // 2, dtype=np.float64)
        plain: NDArray[np.float64] = self.base ** (-2 * pairs / head_size)
        if self.ramp is None:
            return plain / self.stretch
        first, last = self.ramp
        return plain * np.interp(pairs, [first, max(last, first + 0.5)], [1, 1 / self.stretch])


def read_rope(settings: Settings, head_size: int, halves: bool) -> Rope:
    rotated = settings.size("rope.dimension_count", head_size)
    if rotated != head_size or rotated % 2:
        raise ValueError(f"unsupported RoPE over {rotated} of a head's {head_size} dimensions")
    scaling = settings.get("rope.scaling.type", "linear")
    if not isinstance(scaling, str) or scaling not in ("none", "linear", "yarn"):
        raise ValueError(f"unsupported RoPE scaling {scaling!r}: supported are linear and yarn")
    base = settings.number("rope.freq_base", 10000.0)
    stretch = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0))
    gain = settings.number("rope.scaling.attn_factor", 1.0)
    trained = settings.size("rope.scaling.original_context_length", 0)
    if scaling != "yarn":
        return Rope(base, halves, stretch if scaling == "linear" else 1.0, gain)
    if base <= 1:
        raise ValueError(f"YaRN needs {settings.prefix}rope.freq_base above 1, not {base}")
    trained = trained or settings.size("context_length")

    def pair_that_turns(times: float) -> float:
        return head_size / 2 * math.log(trained / (times * math.tau), base)

    # Pairs that turned often within the trained length stay as they are; slow ones are stretched.
    first = math.floor(pair_that_turns(settings.number("rope.scaling.yarn_beta_fast", 32.0)))
    last = math.ceil(pair_that_turns(settings.number("rope.scaling.yarn_beta_slow", 1.0)))
    gain *= 1 + 0.1 * math.log(max(stretch, 1))
    return Rope(base, halves, stretch, gain, (max(first, 0), min(last, head_size - 1)))
