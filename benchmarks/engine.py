"""Whole workloads through the engine: mixed lengths, shared prompts and speculation."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np

from jaxggml import models
from jaxggml.models import Engine, Model, Sampling

_COMPILING = "/jax/core/compile/backend_compile_duration"


def _seconds(*runs: Callable[[], object], repetitions: int = 5) -> list[float]:
    """The median of each. They take turns, after a round that compiles."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(1 + repetitions):
        for run, own in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def _generation(
    model: Model, lengths: list[int], tokens: int, samples: int = 1
) -> Callable[[], object]:
    rng = np.random.default_rng(0)
    prompts = [rng.integers(model.config.vocabulary, size=n).tolist() for n in lengths] * samples
    return lambda: models.generate(model, prompts, max_tokens=tokens, temperature=0.8)


def mixed(model: Model) -> None:
    lengths = (
        np.random.default_rng(0).lognormal(np.log(256), 0.85, 64).clip(1, 2048).astype(int).tolist()
    )
    (seconds,), compiled = _seconds(_generation(model, lengths, 128), repetitions=2), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event)
    )
    _generation(model, lengths[:-1], 128)()
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    memory = f", {peak / 1e9:.1f} GB at most" if peak else ""
    print(
        f"64 prompts with {sum(lengths):,} tokens, and 128 new ones each: {seconds:.2f} s{memory}"
    )
    print(f"With one prompt fewer: {compiled.count(_COMPILING)} new programs")


def many(model: Model) -> None:
    (seconds,) = _seconds(_generation(model, [128] * 1000, 128), repetitions=1)
    print(f"1,000 requests of 128 tokens in and 128 out: {128_000 / seconds:,.0f} output tokens/s")


def samples(model: Model) -> None:
    one, more = _seconds(*(_generation(model, [4096], 1, count) for count in (1, 32)))
    print(f"The first tokens of 32 samples of 4,096 tokens: {more:.3f} s, {more / one:.2f}x one's")


def uneven(model: Model) -> None:
    alone, together = _seconds(*(_generation(model, [512] + [8] * n, 1) for n in (0, 7)))
    print(
        f"A prompt of 512 tokens with seven of 8: {together:.3f} s, {together / alone:.2f}x alone"
    )


def speculation(model: Model, tokenizer: models.Tokenizer, draft: Model | None) -> None:
    passage = " ".join(topics["objects"].split()[:150])
    prompts = {
        "Copying": tokenizer.encode(f"{passage}\n\n{passage}\n\n{passage[:100]}"),
        "A story": tokenizer.encode_chat([{"role": "user", "content": "Tell me a long story."}]),
    }
    for task, prompt in prompts.items():
        engines = [Engine(model, draft=own) for own in (None, draft or "ngram")]
        # After the first round the prompt is in the cache, so this times the replies.
        runs = (lambda e=e, p=prompt: e.generate([p], Sampling(128)) for e in engines)
        plain, guessing = _seconds(*runs)
        print(
            f"{task}: {128 / plain:.0f} tokens/s, and {plain / guessing:.2f}x that with "
            f"{engines[1].stats.acceptance_rate:.0%} of the guesses accepted"
        )


def main() -> None:
    workloads = {function.__name__: function for function in (mixed, many, samples, uneven)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*workloads, "speculation"], default=workloads)
    parser.add_argument("--draft", type=Path, help="for speculation; default: n-gram lookup")
    arguments = parser.parse_args()
    model, tokenizer = models.load(arguments.model)
    for name in arguments.only:
        if name in workloads:
            workloads[name](model)
        elif tokenizer is None:
            parser.error("speculation needs a trained model, with its tokenizer")
        else:
            speculation(model, tokenizer, arguments.draft and models.load(arguments.draft)[0])


if __name__ == "__main__":
    main()
