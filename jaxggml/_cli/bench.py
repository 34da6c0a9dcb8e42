"""Time prompts and generation in tokens per second, as llama-bench does."""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxggml import models
from jaxggml._cli import loading, options, output
from jaxggml.models._flat import Flat
from jaxggml.models._generate import feed
from jaxggml.models._prompts import Ids, chunks
from jaxggml.models._sample import Sampler

if TYPE_CHECKING:
    from jaxggml.models import Model

# Only memory limits a test: random tokens mean nothing within the model's context either.
_ANY_CONTEXT = 2**30


class _Test(NamedTuple):
    """One of `n_prompt` and `n_gen` is zero. The names are llama-bench's."""

    n_prompt: int
    n_gen: int
    n_depth: int
    n_parallel: int

    def __str__(self) -> str:
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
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
    if not sizes:
        raise ValueError("-p 0 and -n 0 leave nothing to measure")
    model, _ = loading.load(loading.open_model(args), args)
    combinations = itertools.product(args.parallel, args.n_depth, sizes)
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
    timer = _time_prompt if test.n_prompt else _time_generation
    runs = output.progress(range(1 + args.repetitions), str(test), "run")
    _, *seconds = [timer(model, test, args) for _ in runs]  # The first run compiles.
    rates = [test.n_parallel * (test.n_prompt + test.n_gen) / s for s in seconds]
    device = jax.devices()[0]
    return {
        **test._asdict(),
        "type_k": model.config.cache_type(args.cache_type_k).name.lower(),
        "type_v": model.config.cache_type(args.cache_type_v).name.lower(),
        "device": device.device_kind,
        "peak_bytes_in_use": (device.memory_stats() or {}).get("peak_bytes_in_use"),
        "avg_ts": statistics.mean(rates),
        "stddev_ts": statistics.stdev(rates) if len(rates) > 1 else 0.0,
        "samples_ts": rates,
    }


def _time_generation(model: Model, test: _Test, args: argparse.Namespace) -> float:
    steps = models.stream(
        model,
        [prompt.tolist() for prompt in _prompts(model, test, max(test.n_depth, 1))],
        max_tokens=1 + test.n_gen,
        context=_ANY_CONTEXT,
        **options.sampling(args),
        **options.cache_types(args),
    )
    next(steps)  # This token comes from the prompt's logits.
    start = time.perf_counter()
    for _ in steps:
        pass
    return time.perf_counter() - start


def _time_prompt(model: Model, test: _Test, args: argparse.Namespace) -> float:
    # `stream` cannot pause between the depth and the prompt, so this feeds its chunks itself.
    sampler = Sampler.create(test.n_parallel, **options.sampling(args))
    before, timed = (chunks(_prompts(model, test, n)) for n in (test.n_depth, test.n_prompt))
    capacity, types = test.n_depth + test.n_prompt, options.cache_types(args)
    weights, cache = Flat.of(model), Flat.of(model.cache(test.n_parallel, capacity, **types))
    if before:
        _, cache = feed(weights, sampler, before, cache)
    jax.block_until_ready(cache)
    start = time.perf_counter()
    tokens, _ = feed(weights, sampler, timed, cache)
    if np.asarray(tokens).min() < 0:
        raise ValueError("the model's logits are not finite: its weights may be damaged")
    return time.perf_counter() - start


def _prompts(model: Model, test: _Test, length: int) -> list[Ids]:
    shape = (test.n_parallel, length)
    return list(
        np.random.default_rng(0).integers(model.config.vocabulary, size=shape, dtype=np.int32)
    )
