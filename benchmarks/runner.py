"""Times cases on both sides, and checks that the two agree."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # ggml shares the card.

import numpy as np
from numpy.typing import NDArray

from benchmarks import ours, peer
from benchmarks.cases import Case
from benchmarks.ggml import Ggml
from benchmarks.tables import describe_card


def check_agreement(name: str, result: NDArray[np.float32], expected: NDArray[np.float32]) -> None:
    if not np.sum((result - expected) ** 2) < 2e-3 * np.sum(expected**2):
        raise SystemExit(f"{name}: our result and the peer's differ")


class Runner:
    def __init__(self) -> None:
        card = describe_card()
        self.ggml = Ggml(peer.build())
        self._time_peer = functools.lru_cache(1)(self.ggml.time)
        print(f"{card}, {peer.PACKAGE}")

    def times(
        self, cases: list[Case], with_peer: bool = True
    ) -> Iterator[tuple[float, float | None]]:
        """Our microseconds per call and ggml's, for each case."""
        # Everything is compiled first, since timing needs an idle host.
        with ThreadPoolExecutor() as pool:
            programs = list(pool.map(ours.compile_replay, cases))
        for case, program in zip(cases, programs, strict=True):
            time, result = ours.time(case, program)
            if not (with_peer and case.has_peer):
                yield time, None
                continue
            peer_time, expected = self._time_peer(dataclasses.replace(case, dtype="float32"))
            check_agreement(f"{case}, {case.tokens} tokens", result, expected)
            yield time, peer_time


def run_parts(module: str, summary: str | None, parts: dict[str, Callable[[Runner], None]]) -> None:
    """The command line of a benchmark that has several tables."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=summary)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    names, runner = parser.parse_args().only, Runner()
    for name in names:
        parts[name](runner)
