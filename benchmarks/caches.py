"""The attention that is timed, and the operands that both sides get."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

import jaxggml as jg
from benchmarks.cases import BYTES_PER_SECOND, DISTINCT_BYTES, FLOPS, normal
from jaxggml import QType


@dataclasses.dataclass(frozen=True)
class CacheCase:
    qtype: QType
    sequences: int
    capacity: int
    live: int | None = None  # Positions of each sequence; by default, all.
    tokens: int = 1  # They are the last of those.
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    rounds: int = 16

    @property
    def length(self) -> int:
        return self.live or self.capacity

    def _bytes(self, positions: int) -> int:
        return 2 * self.sequences * positions * self.kv_heads * self.qtype.row_bytes(self.head_size)

    def roofline(self) -> float:
        """The seconds that reading the cache or multiplying takes, whichever is longer."""
        logits = self.sequences * self.heads * self.tokens * (self.length - self.tokens / 2)
        return max(self._bytes(self.length) / BYTES_PER_SECOND, 4 * logits * self.head_size / FLOPS)

    @property
    def copies(self) -> int:
        """How many caches the calls rotate through, so that the live bytes outgrow the L2."""
        # Four times the L2 must do where each copy costs a long call, or room that is not live.
        distinct = DISTINCT_BYTES / 3 if self.live or self.tokens > 1 else DISTINCT_BYTES
        return math.ceil(distinct / self._bytes(self.length))

    @property
    def calls(self) -> int:
        """Of one graph: enough to hide the cost of starting it."""
        return self.copies * math.ceil(min(5e-3 / self.roofline(), 180) / self.copies)

    def q(self) -> NDArray[np.float32]:
        return normal(self.sequences, self.tokens, self.heads, self.head_size)

    def cache(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The bytes or floats of keys and values, which are two windows into a pool of rows."""
        scale = {"scale": 1.0} if self.qtype is QType.F8_E4M3 else {}
        some = jax.tree.leaves(jg.quantize(normal(8191, self.head_size), self.qtype, **scale))[0]
        shape = self.sequences, self.capacity, self.kv_heads
        pool = np.resize(np.asarray(some), (math.prod(shape) + 1, some.shape[1]))
        return pool[:-1].reshape(*shape, -1), pool[1:].reshape(*shape, -1)
