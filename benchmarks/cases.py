"""What is timed, and the operands that both sides get."""

from __future__ import annotations

import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxggml import QType
from jaxggml.testing._blocks import random_blocks

# An H200's limits: reading, and XLA's best bfloat16 GEMM.
BYTES_PER_SECOND = 4.3e12
FLOPS = 790e12

# A graph reads this much from distinct addresses before it repeats: 12 times an H200's L2.
DISTINCT_BYTES = 600e6
# At the roofline, a graph and a replay last long enough to hide the cost of starting them.
_GRAPH_SECONDS = 2.6e-3
_REPLAY_SECONDS = 0.04
_MOST_CALLS = 256


@dataclasses.dataclass(frozen=True)
class Case:
    qtype: QType  # BF16 stands for XLA's own dot.
    n: int = 14336
    k: int = 4096
    tokens: int = 1
    used: int = 0  # Experts per token; 0 for mul_mat.
    experts: int = 1
    dtype: str = "float32"  # Of our activations; ggml's are always float32.
    fp8_scale: tuple[int, ...] | None = None  # The shape of w_scale, which asks for fp8_matmul.
    # Puts one expert among those of half the "tokens", or in half of all the "ids".
    skew: str | None = None
    block: bool = False  # Times route and moe, with three such stacks, in place of mul_mat_id.
    most_rounds: int = 16

    def __str__(self) -> str:
        routing = f", {self.used} of {self.experts}" if self.used else ""
        return f"{self.qtype} {self.n}x{self.k}{routing}"

    @property
    def has_peer(self) -> bool:
        # ggml-cuda has no matvec for the ternary formats, and this version predates FP8.
        return self.qtype not in (QType.TQ1_0, QType.TQ2_0, QType.F8_E4M3, QType.BF16)

    @property
    def bytes_read(self) -> float:
        """The weights that one call needs: for experts, the mean under uniform routing."""
        share = 1 - (1 - self.used / self.experts) ** self.tokens if self.used else 1
        return share * self.experts * self.n * self.qtype.row_bytes(self.k)

    def roofline(self, bytes_per_second: float = BYTES_PER_SECOND, flops: float = FLOPS) -> float:
        """The seconds that reading the weights or multiplying takes, whichever is longer."""
        work = 2 * self.tokens * max(self.used, 1) * self.n * self.k
        return max(self.bytes_read / bytes_per_second, work / flops)

    @property
    def copies(self) -> int:
        return math.ceil(DISTINCT_BYTES / (self.experts * self.n * self.qtype.row_bytes(self.k)))

    @property
    def calls(self) -> int:
        return int(np.clip(_GRAPH_SECONDS / self.roofline(), self.copies, _MOST_CALLS))

    @property
    def rounds(self) -> int:
        return min(self.most_rounds, math.ceil(_REPLAY_SECONDS / (self.calls * self.roofline())))

    def weights(self) -> list[NDArray[Any]]:
        """Call i multiplies `weights[i % copies]`. Each is its own window into a pool of rows."""
        if self.qtype is QType.BF16:
            some = normal(1021, self.k).astype(jnp.bfloat16)
        elif self.qtype is QType.F8_E4M3:
            some = (64 * normal(1021, self.k)).astype(jnp.float8_e4m3fn).view(np.uint8)
        else:
            some = random_blocks(self.qtype, (1021, self.k))
        rows = self.experts * self.n
        pool = np.resize(some, (rows + self.copies, some.shape[1]))
        shape = (self.experts, self.n, -1) if self.used else (self.n, -1)
        return [pool[i : i + rows].reshape(shape) for i in range(self.copies)]

    def x(self) -> NDArray[np.float32]:
        return normal(self.tokens, self.k)

    def logits(self) -> NDArray[np.float32]:
        """Each call's router logits."""
        logits = normal(self.calls, self.tokens, self.experts)
        if self.skew:
            logits[:, ::2, 0] = np.inf
        return logits

    def ids(self) -> NDArray[np.int32]:
        """Each call's experts."""
        ids = np.ascontiguousarray((-self.logits()).argsort()[..., : self.used], np.int32)
        if self.skew == "ids":
            ids[:, ::2] = 0
        return ids


def median_microseconds(replay: Callable[[], object]) -> float:
    """The median wall time of a replay, once its graph has been captured."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        replay()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6


def normal(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


FORMATS = [Case(qtype) for qtype in sorted(QType, key=str) if qtype.is_quantized]
EXPERTS = [
    Case(QType.Q4_K, 768, 2048, used=8, experts=128),
    Case(QType.Q4_K, 2048, 768, used=8, experts=128),
    Case(QType.MXFP4, 2880, 2880, used=4, experts=32),
    Case(QType.Q4_K, 14336, 4096, used=2, experts=8),
]
SHAPES = [
    Case(QType.Q4_K, 4096, 4096),
    Case(QType.Q4_K, 4096, 14336),
    Case(QType.Q4_K, 1024, 4096),
    Case(QType.Q6_K, 128256, 4096),
    *EXPERTS,
]
