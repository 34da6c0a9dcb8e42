"""The delta net, latent and wide attention, pages and more, beside ggml on CUDA or on the CPU."""

from __future__ import annotations

import argparse
import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import layer_cases
from benchmarks.cases import DISTINCT_BYTES
from benchmarks.chain import Chain
from benchmarks.cores import fastest_seconds, parse_arguments, take_cores
from benchmarks.ggml import Ggml, GgmlCpu
from benchmarks.layer_cases import Heads, LayerCase
from benchmarks.runner import Runner, check_agreement
from benchmarks.tables import print_header

_CPU_DISTINCT_BYTES = 128e6
_FEWEST_SETS, _MOST_SETS = 4, 192
# The calls of a CUDA graph and its rounds, which together hide JAX's cost of starting them.
_PROMPT_REPLAY, _DECODING_REPLAY, _SHORT_REPLAY = (24, 6), (96, 12), (_MOST_SETS, 96)
_GGML_ROUNDS = 8


def _cases(
    dtype: Any, prompt: int, sequences: int, depth: int
) -> dict[str, Callable[[], LayerCase]]:
    def case(make: Callable[..., LayerCase], *sizes: Any, **keywords: Any) -> Any:
        return functools.partial(make, dtype, *sizes, **keywords)

    attention, llama = functools.partial(case, layer_cases.attention), Heads(32, 8, 128)
    tokens, many, cache = f"{prompt:,} tokens", 4 * sequences, f"{sequences} x {depth:,}"
    cases = {
        f"Delta net, {tokens}": case(layer_cases.delta_net, 1, prompt),
        "Delta net, one token": case(layer_cases.delta_net, 1, 1),
        f"Delta net, {many} sequences of one token": case(layer_cases.delta_net, many, 1),
        f"Convolution, {tokens}": case(layer_cases.convolution, 1, prompt),
        f"Convolution, {many} sequences of one token": case(layer_cases.convolution, many, 1),
        f"RoPE, {tokens}": case(layer_cases.rope, prompt),
        "Experts, one token": case(layer_cases.experts, 1),
        f"Experts, {tokens}": case(layer_cases.experts, prompt),
        f"Latent decoding, {cache}, 16 heads": attention(
            Heads(16, 1, 576, 512), sequences, 1, depth
        ),
        f"Latent decoding, {cache}, 128 heads": attention(
            Heads(128, 1, 576, 512), sequences, 1, depth
        ),
        f"Latent prompt, {tokens}, 16 heads": attention(Heads(16, 1, 576, 512), 1, prompt, prompt),
        f"Prompt, {tokens}, 16 on 2 heads of 512": attention(Heads(16, 2, 512), 1, prompt, prompt),
        f"Prompt, {tokens}, softcap": attention(llama, 1, prompt, prompt, softcap=50),
    }
    stages = {f"Prompt, {tokens}": (1, prompt, prompt), f"Decoding, {cache}": (sequences, 1, depth)}
    for name, sizes in stages.items():
        cases[name] = attention(llama, *sizes)
        cases[f"{name}, shuffled pages"] = attention(llama, *sizes, page_size=64)
        cases[f"{name}, shuffled pages, ragged"] = attention(
            llama, *sizes, page_size=64, ragged=True
        )
    return cases


def _copies(case: LayerCase, count: int) -> list[tuple[Any, ...]]:
    operands = jax.device_put(case.operands)
    return [jax.tree.map(jnp.copy, operands) for _ in range(count)]


def _check(name: str, case: LayerCase, expected: np.ndarray[Any, Any]) -> None:
    result = case.result()
    check_agreement(name, result, expected[: result.size])  # ggml appends a delta net's state.


def _chain(case: LayerCase) -> tuple[Chain, list[tuple[Any, ...]]]:
    sets = _copies(case, min(max(case.copies(DISTINCT_BYTES), _FEWEST_SETS), _MOST_SETS))
    function = (lambda *operands: case.ours(*operands)[1]) if case.has_state else case.ours
    decoding = _DECODING_REPLAY if len(sets) <= _DECODING_REPLAY[0] else _SHORT_REPLAY
    calls, rounds = _PROMPT_REPLAY if case.tokens > 1 else decoding
    return Chain(function, sets, calls=calls, rounds=rounds, in_place=case.has_state), sets


def _on_cuda(ggml: Ggml, name: str, case: LayerCase) -> list[float]:
    chain, sets = _chain(case)
    ours = chain.microseconds(sets)
    theirs, expected = ggml.time_calls(
        lambda graph: [case.theirs(graph) for _ in sets], _GGML_ROUNDS
    )
    _check(name, case, expected)
    return [ours, theirs]


def _on_cpu(
    ggml: GgmlCpu, arguments: argparse.Namespace, name: str, case: LayerCase
) -> list[float]:
    """Each of our calls is a program of its own, since XLA would run those of one side by side."""
    sets = _copies(case, case.copies(_CPU_DISTINCT_BYTES))
    function = jax.jit(case.ours, donate_argnums=[0] * case.has_state)

    def replay() -> None:
        for i, operands in enumerate(sets):
            results = jax.block_until_ready(function(*operands))
            if case.has_state:
                sets[i] = results[1], *operands[1:]

    with contextlib.ExitStack() as cleanup:
        graph = ggml.graph(cleanup)
        graph.finish([case.theirs(graph) for _ in sets])
        times = fastest_seconds([replay, graph.replay], arguments)
        _check(name, case, graph.last_result())
    return [seconds / len(sets) * 1e6 for seconds in times]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="with smaller sizes, in float32")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the rows' names")
    arguments = parse_arguments(parser, argv)
    if arguments.cpu:
        ggml = GgmlCpu(take_cores(arguments), arguments.threads)
        time, cases = functools.partial(_on_cpu, ggml, arguments), _cases(np.float32, 512, 4, 2048)
    else:
        time, cases = (
            functools.partial(_on_cuda, Runner().ggml),
            _cases(jnp.bfloat16, 4096, 16, 8192),
        )
    print_header(["Ours", "ggml", "Ratio"], "µs")
    for name in filter(re.compile(arguments.only).search, cases):
        ours, theirs = time(name, cases[name]())
        print(f"| {name} | {ours:,.1f} | {theirs:,.1f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
