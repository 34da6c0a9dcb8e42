"""The constants of rotary position embeddings, as a file gives them."""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from jaxggml.models._settings import Settings

# The architecture, base and trained length of OpenAI's gpt-oss. Its ramp is not truncated to whole
# pairs, but most of its files are older than the key that says so.
_GPT_OSS = ("gpt-oss.", 150_000, 4096)


@dataclasses.dataclass(frozen=True)
class Rope:
    base: float
    halves: bool  # Whether a head's two halves pair up, or neighbours.
    stretch: float = 1.0
    gain: float = 1.0  # Multiplies queries and keys alike.
    ramp: tuple[float, float] | None = None  # YaRN: the pairs over which the stretch sets in.

    def frequencies(self, head_size: int) -> NDArray[np.float64]:
        """Each pair's radians per position."""
        pairs = np.arange(head_size // 2, dtype=np.float64)
        plain: NDArray[np.float64] = self.base ** (-2 * pairs / head_size)
        if self.ramp is None:
            return plain / self.stretch
        first, last = self.ramp
        stretched = np.clip((pairs - first) / (last - first or 0.001), 0, 1)
        return plain * (1 - stretched + stretched / self.stretch)


def yarn_gain(stretch: float, weight: float = 1.0) -> float:
    """What YaRN multiplies queries and keys by, so that more context does not blur attention."""
    return 1 + 0.1 * weight * math.log(max(stretch, 1))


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
    settings.expect("rope.scaling.yarn_ext_factor", 1, -1)  # llama.cpp's -1 means "not set".
    ramp = _yarn_ramp(settings, head_size, base, trained or settings.size("context_length"))
    return Rope(base, halves, stretch, gain * _stated_gain(settings, yarn_gain(stretch)), ramp)


def _yarn_ramp(
    settings: Settings, head_size: int, base: float, trained: int
) -> tuple[float, float]:
    """Pairs that turned often within the trained length stay; slow ones are stretched."""

    def pair_that_turns(times: float) -> float:
        return head_size / 2 * math.log(trained / (times * math.tau), base)

    first = pair_that_turns(settings.number("rope.scaling.yarn_beta_fast", 32.0))
    last = pair_that_turns(settings.number("rope.scaling.yarn_beta_slow", 1.0))
    if settings.flag("rope.scaling.yarn_truncate", (settings.prefix, base, trained) != _GPT_OSS):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, head_size - 1)


def _stated_gain(settings: Settings, usual: float) -> float:
    """llama.cpp's converter writes either of two settings under one key.

    `attention_factor` replaces the usual gain. `attn_factor`, which transformers does not read, is
    in practice the usual gain's reciprocal, as in DeepSeek's Qwen3 8B.
    """
    stated = settings.number("rope.scaling.yarn_attn_factor", usual)
    return usual if math.isclose(stated * usual, 1, rel_tol=1e-5) else stated
