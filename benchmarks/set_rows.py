"""set_rows into a donated cache of 8 heads of 128, from bfloat16, in microseconds per call."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxggml as jg
from benchmarks.chain import Chain
from benchmarks.tables import print_header, print_row

TYPES = ["F16", "F8_E4M3", "Q8_0", "Q5_1", "Q4_0", "IQ4_NL"]
TOKENS = [1, 128, 4096]
_CACHES = 48


def _operand_sets(qtype: str, tokens: int) -> list[tuple[Any, ...]]:
    shape, scale = (1, max(TOKENS), 8, 128), 0.3 if qtype == "F8_E4M3" else None
    rows = np.random.default_rng(0).standard_normal((1, tokens, *shape[2:]), np.float32)
    ids, rows = np.arange(tokens, dtype=np.int32), rows.astype(jnp.bfloat16)
    return [(jg.empty_cache(shape, qtype, scale=scale), ids, rows) for _ in range(_CACHES)]


def _compile(qtype: str, tokens: int) -> Chain:
    shapes = jax.eval_shape(lambda: _operand_sets(qtype, tokens))
    return Chain(functools.partial(jg.set_rows, axis=1), shapes, rounds=32, in_place=True)


def main() -> None:
    print(f"{jax.devices()[0].device_kind}, {jg.backend_info()['active']}, jax {jax.__version__}")
    with ThreadPoolExecutor() as pool:
        chains = {qtype: pool.map(functools.partial(_compile, qtype), TOKENS) for qtype in TYPES}
    print_header(TOKENS)
    for qtype in TYPES:
        pairs = zip(chains[qtype], TOKENS, strict=True)
        print_row(qtype, [chain.microseconds(_operand_sets(qtype, n)) for chain, n in pairs])


if __name__ == "__main__":
    main()
