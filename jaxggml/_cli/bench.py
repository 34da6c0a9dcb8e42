"""Time prompts and generation in tokens per second, as llama-bench does."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxggml._cli import loading, options, output
from jaxggml.models import Completion, Engine, Model, Sampling
from jaxggml.models._engine.engine import OneCall

# Only memory limits a test: random tokens mean nothing within the model's context either.
_ANY_CONTEXT = 2**30
_LONGEST = 8  # Times the median, for the prompts of a workload.

Prompts = list[list[int]]


class _Test(NamedTuple):
    """The names are llama-bench's. A workload has prompts and replies, and other tests have one."""

    n_prompt: int
    n_gen: int
    n_depth: int
    n_parallel: int

    def __str__(self) -> str:
        counts = {"pp": self.n_prompt, "tg": self.n_gen}
        name = "+".join(f"{kind}{count}" for kind, count in counts.items() if count)
        return f"{name} @ d{self.n_depth}" if self.n_depth else name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flags, minimum, default, meaning in (
        (("-p", "--n-prompt"), 0, "512", "tokens in the prompt test; 0 skips it"),
        (("-n", "--n-gen"), 0, "128", "tokens in the generation test; 0 skips it"),
        (("-d", "--n-depth"), 0, "0", "tokens already in the cache"),
        (("-np", "--parallel"), 1, "1", "sequences at once"),
    ):
        summary = f"{meaning} (default: {default})"
        parser.add_argument(
            *flags, type=_counts(minimum), default=default, metavar="N,...", help=summary
        )
    parser.add_argument(
        "--requests",
        type=_counts(1),
        metavar="N,...",
        help="instead, time a workload of N requests, each with a prompt and a reply",
    )
    parser.add_argument(
        "--spread",
        type=options.number(float, 0, 10),
        default=0.85,
        metavar="X",
        help="the standard deviation of the logarithm of those prompts' lengths (default: 0.85)",
    )
    parser.add_argument(
        "-r",
        "--repetitions",
        type=options.number(int, 1),
        default=5,
        metavar="N",
        help="timed runs of each test (default: 5)",
    )
    options.add_model(parser)
    options.add_sampling(parser)
    options.add_running(parser)


def run(args: argparse.Namespace) -> None:
    sizes = [(p, 0) for p in args.n_prompt if p] + [(0, n) for n in args.n_gen if n]
    if args.requests:
        sizes = [(p, n) for p in args.n_prompt for n in args.n_gen if p and n]
        if not sizes or args.parallel != [1]:
            raise ValueError("--requests needs -p and -n above 0, and takes the place of -np")
    if not sizes:
        raise ValueError("-p 0 and -n 0 leave nothing to measure")
    model, _ = loading.load(loading.open_model(args), args)
    combinations = itertools.product(args.requests or args.parallel, args.n_depth, sizes)
    tests = [_Test(p, n, depth, parallel) for parallel, depth, (p, n) in combinations]
    results = [_measure(model, test, args) for test in tests]
    if args.json:
        output.write_json(results)
        return
    rows = [
        (str(test), str(test.n_parallel), f"{result['avg_ts']:.2f} ± {result['stddev_ts']:.2f}")
        for test, result in zip(tests, results, strict=True)
    ]
    output.write_table([("test", "sequences", "tokens/s"), *rows], numeric=[1, 2])


def _counts(minimum: int) -> Callable[[str], list[float]]:
    def counts(text: str) -> list[float]:
        return [options.number(int, minimum)(part) for part in text.split(",")]

    return counts


def _measure(model: Model, test: _Test, args: argparse.Namespace) -> dict[str, Any]:
    # A prompt is timed at a depth by finding that in the cache, which `generate` would not keep.
    kind = Engine if test.n_prompt and test.n_depth else OneCall
    engine = kind(
        model, context=_ANY_CONTEXT, max_sequences=test.n_parallel, **options.cache_types(args)
    )
    sampling = options.sampling(args)
    timer = (
        _time_generation if not test.n_prompt else _time_workload if test.n_gen else _time_prompt
    )
    lengths = _lengths(test, args.spread)
    rng = np.random.default_rng(0)  # Each run has new tokens, so that it reuses no prefix.

    def prompts() -> Prompts:
        rows = [rng.integers(model.config.vocabulary, size=length).tolist() for length in lengths]
        shared = test.n_depth if args.requests else 0
        return [rows[0][:shared] + row[shared:] for row in rows]

    runs = output.progress(range(1 + args.repetitions), str(test), "run")
    _, *timed = [timer(engine, prompts(), sampling, test) for _ in runs]  # The first run compiles.
    rates = [tokens / seconds for tokens, seconds in timed]
    device = jax.devices()[0]
    return {
        **test._asdict(),
        "type_k": model.config.cache_type(args.cache_type_k).name.lower(),
        "type_v": model.config.cache_type(args.cache_type_v).name.lower(),
        "device": device.device_kind,
        "peak_bytes_in_use": (device.memory_stats() or {}).get("peak_bytes_in_use"),
        "prompt_tokens": sum(lengths),
        "avg_ns": round(1e9 * statistics.mean(seconds for _, seconds in timed)),
        "avg_ts": statistics.mean(rates),
        "stddev_ts": statistics.stdev(rates) if len(rates) > 1 else 0.0,
        "samples_ts": rates,
    }


def _lengths(test: _Test, spread: float) -> list[int]:
    if not (test.n_prompt and test.n_gen):
        return [max(test.n_depth + test.n_prompt, 1)] * test.n_parallel
    factors = np.random.default_rng(0).lognormal(0, spread, test.n_parallel).clip(max=_LONGEST)
    return [test.n_depth + max(round(test.n_prompt * factor), 1) for factor in factors]


def _run(engine: Engine, prompts: Prompts, sampling: Sampling, tokens: int) -> None:
    _check(engine.generate(prompts, dataclasses.replace(sampling, max_tokens=tokens)))


def _check(replies: list[Completion]) -> None:
    if errors := [reply.error for reply in replies if reply.error]:
        raise ValueError(errors[0])


def _time_workload(
    engine: Engine, prompts: Prompts, sampling: Sampling, test: _Test
) -> tuple[int, float]:
    start = time.perf_counter()
    _run(engine, prompts, sampling, test.n_gen)
    return len(prompts) * test.n_gen, time.perf_counter() - start


def _time_prompt(
    engine: Engine, prompts: Prompts, sampling: Sampling, test: _Test
) -> tuple[int, float]:
    if test.n_depth:
        _run(engine, [prompt[: test.n_depth + 1] for prompt in prompts], sampling, 1)
    fed, start = engine.stats.fed_tokens, time.perf_counter()
    _run(engine, prompts, sampling, 1)
    return engine.stats.fed_tokens - fed, time.perf_counter() - start


def _time_generation(
    engine: Engine, prompts: Prompts, sampling: Sampling, test: _Test
) -> tuple[int, float]:
    """The clock starts once every prompt has been read."""
    # Until then, the earlier sequences gain a token in each step, so they need some to spare.
    spare = len(prompts) - 1 + sum(map(len, prompts[1:])) // 128
    sampling = dataclasses.replace(sampling, max_tokens=1 + spare + test.n_gen)
    replies = [engine.add(prompt, sampling) for prompt in prompts]
    while not all(reply.tokens or reply.finish_reason for reply in replies):
        engine.step()
    before, start = sum(len(reply.tokens) for reply in replies), time.perf_counter()
    while (
        engine.unfinished
        and sum(len(r.tokens) for r in replies) - before < len(prompts) * test.n_gen
    ):
        engine.step()
    result = sum(len(reply.tokens) for reply in replies) - before, time.perf_counter() - start
    for reply in replies:
        engine.cancel(reply)
    engine.step()
    _check(replies)
    return result
