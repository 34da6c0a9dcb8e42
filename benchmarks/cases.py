"""What is timed, and the operands that both sides get."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from jaxggml import QType
from tests.reference import random_blocks

# A graph reads this much from distinct addresses before it repeats: 12 times an H100's L2.
_DISTINCT_BYTES = 600e6
# A graph is long enough to hide the cost of starting it.
_GRAPH_BYTES = 8e9
_MOST_CALLS = 256


@dataclasses.dataclass(frozen=True)
class Case:
    qtype: QType
    n: int = 14336
    k: int = 4096
    tokens: int = 1
    used: int = 0  # Experts per token; 0 for mul_mat.
    experts: int = 1

    def __str__(self) -> str:
        routing = f", {self.used} of {self.experts}" if self.used else ""
        return f"{self.qtype} {self.n}x{self.k}{routing}"

    @property
    def bytes_read(self) -> float:
        """The weights that one call needs: for experts, the mean under uniform routing."""
        share = 1 - (1 - self.used / self.experts) ** self.tokens if self.used else 1
        return share * self.experts * self.n * self.qtype.row_bytes(self.k)


# ggml-cuda has no matvec for the ternary formats, and this version predates FP8.
WITHOUT_PEER = (QType.TQ1_0, QType.TQ2_0, QType.F8_E4M3)

FORMATS = [Case(qtype) for qtype in sorted(QType, key=str) if qtype.is_quantized]
SHAPES = [
    Case(QType.Q4_K, 4096, 4096),
    Case(QType.Q4_K, 4096, 14336),
    Case(QType.Q4_K, 1024, 4096),
    Case(QType.Q6_K, 128256, 4096),
    Case(QType.Q4_K, 768, 2048, used=8, experts=128),
    Case(QType.Q4_K, 2048, 768, used=8, experts=128),
    Case(QType.MXFP4, 2880, 2880, used=4, experts=32),
    Case(QType.Q4_K, 14336, 4096, used=2, experts=8),
]


@dataclasses.dataclass(frozen=True)
class Operands:
    """Call i multiplies `weights[i % len(weights)]`, by `ids[i]` if the case has experts."""

    weights: list[NDArray[np.uint8]]
    x: NDArray[np.float32]
    ids: NDArray[np.int32]

    @classmethod
    def of(cls, case: Case) -> Operands:
        rng = np.random.default_rng(0)
        rows = case.experts * case.n
        copies = int(np.ceil(_DISTINCT_BYTES / (rows * case.qtype.row_bytes(case.k))))
        calls = int(np.clip(_GRAPH_BYTES / case.bytes_read, copies, _MOST_CALLS))
        # Each weight is its own window into a pool of random rows.
        pool = np.resize(
            random_blocks(case.qtype, (1021, case.k)), (rows + copies, case.qtype.row_bytes(case.k))
        )
        shape = (case.experts, case.n, -1) if case.used else (case.n, -1)
        order = rng.random((calls, case.tokens, case.experts)).argsort().astype(np.int32)
        return cls(
            weights=[pool[i : i + rows].reshape(shape) for i in range(copies)],
            x=rng.standard_normal((case.tokens, case.k), np.float32),
            ids=np.ascontiguousarray(order[..., : case.used]),
        )

    @property
    def calls(self) -> int:
        return len(self.ids)


def microseconds_per_call(replay: Callable[[], object], calls: int) -> float:
    """The median wall time of a replay, after both sides have had time to capture their graphs."""
    times = []
    for _ in range(15):
        start = time.perf_counter()
        replay()
        times.append(time.perf_counter() - start)
    return statistics.median(times[5:]) / calls * 1e6
