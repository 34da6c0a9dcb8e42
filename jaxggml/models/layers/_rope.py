"""The constants of rotary position embeddings, as a file gives them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxggml.models.layers._source import Source
from jaxggml.models.layers._step import Step


def yarn_gain(stretch: float, weight: float = 1.0) -> float:
    """What YaRN multiplies queries and keys by, so that more context does not blur attention."""
    return 1 + 0.1 * weight * math.log(max(stretch, 1))


class Rope(NamedTuple):
    columns: int  # How many of a head's are turned.
    base: float
    interleaved: bool = False  # Whether neighbours pair up, or the two halves.
    stretch: float = 1.0
    gain: float = 1.0  # Multiplies queries and keys alike.
    ramp: tuple[float, float] | None = None  # YaRN: the pairs over which the stretch sets in.
    divisors: jax.Array | None = None  # Of each pair's frequency.

    @classmethod
    def read(
        cls,
        source: Source,
        head_size: int,
        interleaved: bool = False,
        truncates: bool = True,
        usual_gain: Callable[[float], float] = yarn_gain,
    ) -> Rope:
        """`truncates` and `usual_gain`, a function of the stretch, are defaults for YaRN."""
        columns = _checked(source.size("rope.dimension_count", head_size), head_size)
        scaling = source.get("rope.scaling.type", "linear")
        if not isinstance(scaling, str) or scaling not in ("none", "linear", "yarn"):
            raise ValueError(f"unsupported RoPE scaling {scaling!r}: supported are linear and yarn")
        stretch = source.number("rope.scaling.factor", source.number("rope.scale_linear", 1.0))
        trained = source.size("rope.scaling.original_context_length", 0)
        rope = cls(
            columns,
            source.number("rope.freq_base", 10000.0),
            interleaved,
            stretch=1.0 if scaling == "none" else stretch,
            gain=source.number("rope.scaling.attn_factor", 1.0),
            # Despite the name, files store divisors here.
            divisors=source.whole().optional("rope_freqs.weight", columns // 2),
        )
        if scaling != "yarn":
            return rope
        source.expect("rope.scaling.yarn_ext_factor", 1, -1)  # llama.cpp's -1 means "not set".
        return rope._replace(
            gain=rope.gain * _stated_gain(source, usual_gain(stretch)),
            ramp=_yarn_ramp(source, rope, trained or source.size("context_length"), truncates),
        )

    @classmethod
    def read_local(cls, source: Source, head_size: int) -> Rope:
        """For windowed layers that have a RoPE of their own, which is never stretched."""
        columns = _checked(source.size("rope.dimension_count_swa", head_size), head_size)
        return cls(columns, source.number("rope.freq_base_swa", 10000.0))

    def angles(self, step: Step) -> tuple[jax.Array, jax.Array]:
        """`cos` and `sin` for `rope` and `rope_store`."""

        def compute() -> tuple[jax.Array, jax.Array]:
            frequencies = jnp.asarray(_frequencies(self), jnp.float32)
            if self.divisors is not None:
                frequencies /= self.divisors
            angles = step.positions.astype(jnp.float32)[..., None] * frequencies[None, None]
            return self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)

        return step.once(f"angles {self[:-1]} {self.divisors is None}", compute)


def _frequencies(rope: Rope) -> NDArray[np.float64]:
    """Each pair's radians per position."""
    pairs = np.arange(rope.columns // 2, dtype=np.float64)
    plain: NDArray[np.float64] = rope.base ** (-2 * pairs / rope.columns)
    if rope.ramp is None:
        return plain / rope.stretch
    first, last = rope.ramp
    stretched = np.clip((pairs - first) / (last - first or 0.001), 0, 1)
    return plain * (1 - stretched + stretched / rope.stretch)


def _checked(columns: int, head_size: int) -> int:
    if columns > head_size or columns % 2:
        raise ValueError(f"unsupported RoPE over {columns} of a head's {head_size} dimensions")
    return columns


def _yarn_ramp(source: Source, rope: Rope, trained: int, truncates: bool) -> tuple[float, float]:
    """Pairs that turned often within the trained length stay; slow ones are stretched."""
    if rope.base <= 1:
        raise ValueError(f"YaRN needs {source.key('rope.freq_base')} above 1, not {rope.base}")

    def pair_that_turns(times: float) -> float:
        return rope.columns / 2 * math.log(trained / (times * math.tau), rope.base)

    first = pair_that_turns(source.number("rope.scaling.yarn_beta_fast", 32.0))
    last = pair_that_turns(source.number("rope.scaling.yarn_beta_slow", 1.0))
    if source.flag("rope.scaling.yarn_truncate", truncates):
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, rope.columns - 1)


def _stated_gain(source: Source, usual: float) -> float:
    """llama.cpp's converter writes either of two settings under one key.

    `attention_factor` replaces the usual gain. `attn_factor`, which transformers does not read, is
    in practice the usual gain's reciprocal, as in DeepSeek's Qwen3 8B.
    """
    stated = source.number("rope.scaling.yarn_attn_factor", usual)
    return usual if math.isclose(stated * usual, 1, rel_tol=1e-5) else stated
