"""soft_max beside `jax.nn.softmax` with the same mask, in microseconds per call."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxggml as jg
from benchmarks.cases import BYTES_PER_SECOND, DISTINCT_BYTES
from benchmarks.chain import Chain
from benchmarks.tables import describe_card

SHAPES = [
    (4096, 128),
    (32, 1, 8192),
    (1, 128256),
    (32, 512, 512),
    (32, 128, 4096),
    (8, 2048, 2048),
    (64, 262144),
    (1024, 77, 77),
    (32, 511, 511),
    (32, 128, 4097),
    (64, 50257),
]
SIDES: list[Callable[..., jax.Array]] = [
    lambda x, mask: jg.soft_max(x, mask=mask),
    lambda x, mask: jax.nn.softmax(x, where=mask),
]

_MOST_COPIES = 96
_FEWEST_CALLS = 32  # In one round, whose own start costs about 20 µs.
_REPLAY_SECONDS = 0.01


@functools.cache
def _pool(dtype: str) -> np.ndarray[Any, Any]:
    return np.random.default_rng(0).standard_normal(1_000_003, np.float32).astype(jnp.dtype(dtype))


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    dtype: str
    mask: str

    @property
    def bytes_moved(self) -> int:
        return 2 * math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    @property
    def copies(self) -> int:
        return min(math.ceil(DISTINCT_BYTES / self.bytes_moved), _MOST_COPIES)

    def shown(self) -> np.ndarray[Any, Any] | None:
        """One mask for all heads. A causal one has its rows at the last positions."""
        rows, length = self.shape[-2:]
        if self.mask == "causal":
            return np.tri(rows, length, max(length - rows, 0), bool)
        if self.mask == "random":
            return np.random.default_rng(1).integers(0, 10, (rows, length), np.uint8) > 0
        return None

    def compile(self, side: Callable[..., jax.Array]) -> Chain:
        calls = max(self.copies, _FEWEST_CALLS)
        seconds = calls * max(self.bytes_moved / BYTES_PER_SECOND, 2e-6)
        sets = [(jax.ShapeDtypeStruct(self.shape, self.dtype), self.shown())] * self.copies
        return Chain(side, sets, calls=calls, rounds=math.ceil(_REPLAY_SECONDS / seconds))

    def times(self, chains: list[Chain]) -> list[float]:
        x, mask = jax.device_put((np.resize(_pool(self.dtype), self.shape), self.shown()))
        sets = [(jax.device_put(x, may_alias=False), mask) for _ in range(self.copies)]
        return [chain.microseconds(sets) for chain in chains]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soft_max", description=__doc__)
    masks = ["none", "causal", "random"]
    parser.add_argument("--masks", nargs="+", choices=masks, default=masks)
    columns = list(itertools.product(["float32", "bfloat16"], parser.parse_args().masks))
    print(f"{describe_card()}; XLA's in brackets")

    table = [[Case(shape, *column) for column in columns] for shape in SHAPES]
    # Everything is compiled first, since timing needs an idle host.
    with ThreadPoolExecutor() as pool:
        chains = {
            case: pool.map(case.compile, SIDES) for case in itertools.chain.from_iterable(table)
        }
    print(f"\n| Shape | {' | '.join(map(', '.join, columns))} |\n|---|{'--:|' * len(columns)}")
    for row in table:
        cells = ["{:.1f} ({:.1f})".format(*case.times(list(chains[case]))) for case in row]
        print(f"| {list(row[0].shape)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
