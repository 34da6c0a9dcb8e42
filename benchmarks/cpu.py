"""mul_mat in every format, and whole models, beside ggml's CPU backend on the same cores."""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxggml as jg
from benchmarks import peer
from benchmarks.cases import FORMATS, Case, normal
from benchmarks.ggml import GgmlCpu
from benchmarks.models import OUR_BENCH, call_program
from benchmarks.runner import check_agreement
from jaxggml.testing._blocks import random_blocks

# Long enough for the threads of the side that ran last to stop spinning.
_SETTLING_SECONDS = 0.01


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    add = functools.partial(parser.add_argument, type=int, metavar="N")
    parser.add_argument("models", nargs="*", type=Path, metavar="GGUF", help="files to time whole")
    add("--threads", default=len(os.sched_getaffinity(0)), help="default: one for each core")
    names = [case.qtype.name for case in FORMATS]
    add("--formats", nargs="*", type=str.upper, choices=names, default=names, metavar="NAME")
    add("--tokens", nargs="+", default=[1, 128], help="default: 1 128")
    add("--shape", nargs=2, default=[4096, 4096], metavar=("N", "K"), help="default: 4096 4096")
    add("--megabytes", default=256, help="of distinct weights, to outlast the caches; default: 256")
    add("--repetitions", default=5, help="default: 5")
    add("--peer", type=Path, metavar="FOLDER", help="with ggml and llama-bench; default: build it")
    arguments = parser.parse_args(argv)
    if not 1 <= arguments.threads <= len(os.sched_getaffinity(0)):
        parser.error(f"--threads must be from 1 to {len(os.sched_getaffinity(0))}, the cores here")
    return arguments


def _processor() -> str:
    fields = dict(re.findall(r"^(.*?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "model name" not in fields:
        return platform.machine()
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )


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


def _fastest_seconds(
    replays: Sequence[Callable[[], Any]], arguments: argparse.Namespace
) -> list[float]:
    """The sides take turns, so that a change in the machine's load meets them all."""
    # One thread's processor time is its wall time, less what other programs took from it.
    clock = time.process_time if arguments.threads == 1 else time.perf_counter

    def seconds(replay: Callable[[], Any]) -> float:
        time.sleep(_SETTLING_SECONDS)
        start = clock()
        replay()
        return clock() - start

    rounds = [[seconds(replay) for replay in replays] for _ in range(arguments.repetitions)]
    return [min(times) for times in zip(*rounds, strict=True)]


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
            replays = [functools.partial(_our_replay, weights[:calls], jax.device_put(x))]
            result = np.ravel(replays[0]())
            if has_peer:
                replays.append(functools.partial(ggml.products(tensors[:calls], x, cleanup)))
                check_agreement(f"{case}, {tokens} tokens", result, replays[1]())
            times = _fastest_seconds(replays, arguments)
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
    libraries = arguments.peer or peer.build_for_cpu()
    # XLA starts a thread for each core that it may use, and child processes inherit the cores.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    jax.config.update("jax_platforms", "cpu")
    path = jg.backend_info()["active"]["cpu"]
    print(f"{_processor()}, threads: {arguments.threads}, load: {os.getloadavg()[0]:.1f}")
    print(f"{path} path, jax {jax.__version__}, {peer.PACKAGE}")
    if arguments.formats:
        _time_formats(libraries, arguments)
    if arguments.models:
        _time_models(libraries, arguments)


if __name__ == "__main__":
    main()
