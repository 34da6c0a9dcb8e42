"""mul_mat in every format, and whole models, beside ggml's CPU backend on the same cores."""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxggml as jg
from benchmarks.cases import FORMATS, Case, normal
from benchmarks.cores import fastest_seconds, parse_arguments, take_cores
from benchmarks.ggml import GgmlCpu
from benchmarks.models import OUR_BENCH, call_program
from benchmarks.runner import check_agreement
from jaxggml.testing._blocks import random_blocks


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    add = functools.partial(parser.add_argument, type=int, metavar="N")
    parser.add_argument("models", nargs="*", type=Path, metavar="GGUF", help="files to time whole")
    names = [case.qtype.name for case in FORMATS]
    add("--formats", nargs="*", type=str.upper, choices=names, default=names, metavar="NAME")
    add("--tokens", nargs="+", default=[1, 128], help="default: 1 128")
    add("--shape", nargs=2, default=[4096, 4096], metavar=("N", "K"), help="default: 4096 4096")
    add("--megabytes", default=256, help="of distinct weights, to outlast the caches; default: 256")
    return parse_arguments(parser, argv)


@jax.jit
def _products(weights: list[jg.QuantizedArray], x: jax.Array) -> list[jax.Array]:
    results = []
    for w in weights:
        results.append(jg.mul_mat(w, x))
        # Each call waits for the one before, as ggml's nodes do. XLA's CPU backend drops barriers.
        x = x.at[0, 0].add(0 * results[-1][0, 0])
    return results


def _our_replay(weights: list[jg.QuantizedArray], x: jax.Array) -> Any:
    return _products(weights, x)[-1].block_until_ready()


def _time_format(qtype: jg.QType, ggml: GgmlCpu, arguments: argparse.Namespace) -> list[float]:
    """Prints the format's row, and returns our speed over ggml's for each count of tokens."""
    case = Case(qtype, *arguments.shape)
    copies = math.ceil(arguments.megabytes * 1e6 / case.bytes_read)
    blocks = [np.resize(random_blocks(qtype, (257, case.k)), (case.n, qtype.row_bytes(case.k)))]
    blocks *= copies
    weights = [jg.QuantizedArray(jax.numpy.array(data, copy=True), qtype) for data in blocks]
    has_peer = qtype is not jg.QType.F8_E4M3  # This version of ggml predates it.
    cells, ratios = [], []
    with contextlib.ExitStack() as cleanup:
        tensors, buffer_type = ggml.store(case, blocks, cleanup) if has_peer else ([], "")
        for tokens in arguments.tokens:
            # With many tokens the arithmetic takes the time, wherever the weights come from.
            calls = min(copies, arguments.threads) if tokens > 16 else copies
            x = normal(tokens, case.k)
            ours = functools.partial(_our_replay, weights[:calls], jax.device_put(x))
            replays: list[Callable[[], Any]] = [ours]
            result = np.ravel(ours())
            if has_peer:
                graph = ggml.graph(cleanup)
                activations = graph.tensor(x)
                graph.finish([graph.call("mul_mat", w, activations) for w in tensors[:calls]])
                graph.replay()
                check_agreement(f"{case}, {tokens} tokens", result, graph.last_result())
                replays.append(graph.replay)
            times = fastest_seconds(replays, arguments)
            cells += [f"{seconds / calls * 1e6:,.0f}" for seconds in times]
            ratios += [times[1] / times[0]] if has_peer else []
            cells += [f"{ratios[-1]:.2f}"] if has_peer else ["", ""]
    print(f"| {qtype} | {buffer_type} | {' | '.join(cells)} |", flush=True)
    return ratios


def _time_formats(libraries: Path, arguments: argparse.Namespace) -> None:
    print("\nmul_mat, {} x {}, in µs by number of tokens\n".format(*arguments.shape))
    titles = "".join(f" {n}: ours | {n}: ggml | Ratio |" for n in arguments.tokens)
    print(f"| Format | ggml's buffer |{titles}\n|---|---|{'--:|' * 3 * len(arguments.tokens)}")
    ggml = GgmlCpu(libraries, arguments.threads)
    rows = [_time_format(jg.QType[name], ggml, arguments) for name in arguments.formats]
    if columns := list(zip(*filter(None, rows), strict=True)):
        for name, summary in (("Geometric mean", statistics.geometric_mean), ("Lowest", min)):
            print(f"| {name} | |" + "".join(f" | | {summary(ratios):.2f} |" for ratios in columns))


def _time_models(libraries: Path, arguments: argparse.Namespace) -> None:
    print("\n| Model | Test | Our tokens/s | llama-bench | Ratio |\n|---|---|--:|--:|--:|")
    for path in arguments.models:
        flags = ("-m", path, "-p", 128, "-n", 32, "-r", arguments.repetitions)
        ours, _ = call_program(*OUR_BENCH, *flags, JAX_PLATFORMS="cpu")
        peer_flags = ("-o", "json", "-t", arguments.threads)
        theirs, _ = call_program(libraries / "llama-bench", *peer_flags, *flags)
        for test, *rows in zip(("pp128", "tg32"), ours, theirs, strict=True):
            a, b = (max(row["samples_ts"]) for row in rows)
            print(f"| {path.stem} | {test} | {a:,.1f} | {b:,.1f} | {a / b:.2f} |", flush=True)


def main(argv: list[str] | None = None) -> None:
    arguments = _arguments(argv)
    libraries = take_cores(arguments)
    if arguments.formats:
        _time_formats(libraries, arguments)
    if arguments.models:
        _time_models(libraries, arguments)


if __name__ == "__main__":
    main()
