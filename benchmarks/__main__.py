"""Prints a Markdown table: microseconds, share of the memory roofline, and speed over ggml's."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
import statistics

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # ggml shares the card.

import jax
import numpy as np

import jaxggml as jg
from benchmarks import cases, ours, peer
from benchmarks.ggml import Ggml


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows to run")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1])
    parser.add_argument("--rounds", type=int, default=16, help="runs of the graph in one replay")
    parser.add_argument(
        "--dtype",
        default="float32",
        choices=["float32", "bfloat16", "float16"],
        help="of our activations; ggml's are float32",
    )
    parser.add_argument(
        "--bandwidth",
        type=float,
        default=3.05,
        metavar="TB/S",
        help="the card's reading speed (default: an H100's)",
    )
    return parser.parse_args()


def _measure(case: cases.Case, ggml: Ggml, rounds: int, dtype: str) -> tuple[float, float | None]:
    operands = cases.Operands.of(case)
    time, result = ours.time(case, operands, rounds, dtype)
    if case.qtype in cases.WITHOUT_PEER:
        return time, None
    peer_time, expected = ggml.time(case, operands, rounds)
    if not np.sum((result - expected) ** 2) < 2e-3 * np.sum(expected**2):
        raise SystemExit(f"{case}: our result and ggml's differ")
    return time, peer_time


def main() -> None:
    arguments = _arguments()
    path = jg.backend_info()["active"].get("cuda")
    if path is None:
        raise SystemExit("the benchmark needs a CUDA card, and JAX sees none")
    ggml = Ggml(peer.build())
    print(f"{jax.devices()[0].device_kind}, {path} path, jax {jax.__version__}, {peer.PACKAGE}")
    for tokens in arguments.tokens:
        print(f"\n| {tokens} token(s), {arguments.dtype} | MB | µs | Roofline | ggml µs | Ratio |")
        print("|---|--:|--:|--:|--:|--:|")
        format_ratios = []
        for row in cases.FORMATS + cases.SHAPES:
            if not re.search(arguments.only, str(row)):
                continue
            case = dataclasses.replace(row, tokens=tokens)
            time, peer_time = _measure(case, ggml, arguments.rounds, arguments.dtype)
            megabytes = case.bytes_read / 1e6
            share = megabytes / arguments.bandwidth / time
            versus = f"{peer_time:.1f} | {peer_time / time:.2f}" if peer_time else "|"
            print(f"| {case} | {megabytes:.1f} | {time:.1f} | {share:.0%} | {versus} |", flush=True)
            if peer_time and row in cases.FORMATS:
                format_ratios.append(peer_time / time)
        if format_ratios:
            mean = statistics.geometric_mean(format_ratios)
            print(f"\nGeometric mean over {len(format_ratios)} formats: {mean:.2f}")


main()
