"""How the CPU benchmarks give both sides the same cores, and time them in turns."""

from __future__ import annotations

import argparse
import functools
import os
import platform
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

import jaxggml as jg
from benchmarks import peer

# Long enough for the threads of the side that ran last to stop spinning.
_SETTLING_SECONDS = 0.01


def parse_arguments(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """With those that every CPU benchmark takes."""
    add, cores = (
        functools.partial(parser.add_argument, type=int, metavar="N"),
        len(os.sched_getaffinity(0)),
    )
    add("--threads", default=cores, help="default: one for each core")
    add("--repetitions", default=5, help="default: 5")
    add("--peer", type=Path, metavar="FOLDER", help="with ggml and llama-bench; default: build it")
    arguments = parser.parse_args(argv)
    if not 1 <= arguments.threads <= cores:
        parser.error(f"--threads must be from 1 to {cores}, the cores here")
    return arguments


def take_cores(arguments: argparse.Namespace) -> Path:
    """Pins this process, prints what the times are of, and gives the peer's folder."""
    libraries: Path = arguments.peer or peer.build_for_cpu()
    # XLA starts a thread for each core that it may use, and child processes inherit the cores.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    jax.config.update("jax_platforms", "cpu")
    path = jg.backend_info()["active"]["cpu"]
    print(f"{_processor()}, threads: {arguments.threads}, load: {os.getloadavg()[0]:.1f}")
    print(f"{path} path, jax {jax.__version__}, {peer.PACKAGE}")
    return libraries


def _processor() -> str:
    fields = dict(re.findall(r"^(.*?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "model name" not in fields:
        return platform.machine()
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )


def fastest_seconds(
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
