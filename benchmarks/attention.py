"""flash_attn: decoding beside ggml, and prompts beside cuDNN."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxggml as jg
from benchmarks.caches import CacheCase
from benchmarks.chain import Chain
from benchmarks.runner import Runner, check_agreement, run_parts
from benchmarks.tables import print_header, print_row
from jaxggml import QType

_SIZES = [(1, 8192), (1, 32768), (16, 4096)]
_PEER_TYPES = [QType.F16, QType.Q8_0, QType.Q4_0]
_OTHER_TYPES = [QType.F8_E4M3, QType.Q5_1, QType.IQ4_NL]
_HEAD_SIZES = [64, 128, 256]


def _attend(q: jax.Array, k: Any, v: Any, offsets: jax.Array) -> Any:
    return jg.flash_attn(q, k, v, is_causal=True, q_offset=offsets)


def _cudnn(q: jax.Array, k: jax.Array, v: jax.Array, _: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")


def _operands(case: CacheCase) -> tuple[Any, ...]:
    cache: Any = case.cache()
    if case.qtype.is_quantized:
        cache = [jg.QuantizedArray(data, case.qtype) for data in cache]
    offsets = np.full(case.sequences, case.length - case.tokens, np.int32)
    return case.q().astype(jnp.bfloat16), *cache, offsets


def _copies(case: CacheCase, operands: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Of the cache and of a prompt's queries. They can be gigabytes, so the card makes them."""
    q, *cache, offsets = operands
    return [
        (jnp.copy(q) if case.tokens > 1 else q, *jax.tree.map(jnp.copy, cache), offsets)
        for _ in range(case.copies)
    ]


def _times(runs: list[tuple[CacheCase, Callable[..., Any]]]) -> Iterator[tuple[float, Any]]:
    """Microseconds per call, and a call's result."""

    def prepared(case: CacheCase, function: Callable[..., Any]) -> tuple[Chain, tuple[Any, ...]]:
        operands = _operands(case)
        shapes = [jax.eval_shape(lambda same: same, operands)] * case.copies
        return Chain(function, shapes, calls=case.calls, rounds=case.rounds), operands

    with ThreadPoolExecutor() as pool:
        chains = list(pool.map(prepared, *zip(*runs, strict=True)))
    for (case, function), (chain, on_host) in zip(runs, chains, strict=True):
        operands = jax.device_put(on_host)
        result = np.asarray(function(*operands), np.float32).ravel()
        yield chain.microseconds(_copies(case, operands)), result


def _print_rows(rows: dict[str, list[CacheCase]], runner: Runner | None = None) -> None:
    """With a runner, ggml's row follows each one that it has."""
    results = _times([(case, _attend) for cases in rows.values() for case in cases])
    for name, cases in rows.items():
        times, ours = zip(*(next(results) for _ in cases), strict=True)
        print_row(name, times)
        if runner and cases[0].qtype in _PEER_TYPES:
            times, theirs = zip(*map(runner.ggml.time_attention, cases), strict=True)
            check_agreement(name, np.concatenate(ours), np.concatenate(theirs))
            print_row("ggml", times)


def _decode(runner: Runner) -> None:
    print_header([f"{sequences} x {capacity}" for sequences, capacity in _SIZES], "Cache")
    types = _PEER_TYPES + _OTHER_TYPES
    _print_rows({str(t): [CacheCase(t, *size) for size in _SIZES] for t in types}, runner)


def _heads(_: Runner) -> None:
    print_header(_HEAD_SIZES, "Head size, 16 x 4096")
    _print_rows(
        {str(t): [CacheCase(t, 16, 4096, head_size=d) for d in _HEAD_SIZES] for t in _PEER_TYPES}
    )


def _capacity(_: Runner) -> None:
    print_header(capacities := [512, 32768], "Capacity, 512 live")
    _print_rows({str(t): [CacheCase(t, 1, c, live=512) for c in capacities] for t in _PEER_TYPES})


def _prompt(_: Runner) -> None:
    print_header(_HEAD_SIZES, "Head size, 4096 causal tokens")
    cases = [
        CacheCase(QType.Q8_0, 1, 4096, tokens=4096, head_size=d, rounds=8) for d in _HEAD_SIZES
    ]
    dense = [dataclasses.replace(case, qtype=QType.BF16) for case in cases]
    rows = {"Q8_0": (cases, _attend), "BF16": (dense, _attend), "cuDNN, BF16": (dense, _cudnn)}
    results = _times([(case, function) for row, function in rows.values() for case in row])
    outputs = {}
    for name in rows:
        times, outputs[name] = zip(*(next(results) for _ in cases), strict=True)
        print_row(name, times)
    check_agreement("prompts", *map(np.concatenate, (outputs["Q8_0"], outputs["cuDNN, BF16"])))


run_parts(
    "attention",
    __doc__,
    {"decode": _decode, "heads": _heads, "capacity": _capacity, "prompt": _prompt},
)
