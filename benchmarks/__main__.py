"""Prints Markdown tables: microseconds, share of the roofline, and speed over ggml's."""

from __future__ import annotations

import argparse
import dataclasses
import re
import statistics

from benchmarks import cases
from benchmarks.runner import Runner


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows to run")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1])
    parser.add_argument(
        "--rounds", type=int, default=16, help="the most runs of the graph in one replay"
    )
    parser.add_argument(
        "--dtype",
        nargs="+",
        default=["float32"],
        choices=["float32", "bfloat16", "float16"],
        help="of our activations; ggml's are float32. Roofline and ratio are for the first",
    )
    parser.add_argument(
        "--bandwidth",
        type=float,
        default=cases.BYTES_PER_SECOND / 1e12,
        metavar="TB/S",
        help="the card's reading speed (default: an H200's)",
    )
    parser.add_argument(
        "--tflops", type=float, default=cases.FLOPS / 1e12, help="its bfloat16 rate (likewise)"
    )
    return parser.parse_args()


def _print_table(runner: Runner, tokens: int, arguments: argparse.Namespace) -> None:
    rows = [row for row in cases.FORMATS + cases.SHAPES if re.search(arguments.only, str(row))]
    sized = [dataclasses.replace(row, tokens=tokens, most_rounds=arguments.rounds) for row in rows]
    dtypes = arguments.dtype
    times = runner.times([dataclasses.replace(case, dtype=d) for case in sized for d in dtypes])

    ours = " | ".join(f"{dtype} µs" for dtype in dtypes)
    print(f"\n| {tokens} token(s) | MB | {ours} | Roofline | ggml µs | Ratio |")
    print("|---|" + "--:|" * (len(dtypes) + 4))
    format_ratios = []
    for row, case in zip(rows, sized, strict=True):
        measured = [next(times) for _ in dtypes]
        time, peer_time = measured[0]
        share = case.roofline(arguments.bandwidth * 1e12, arguments.tflops * 1e12) * 1e6 / time
        ours = " | ".join(f"{own:.1f}" for own, _ in measured)
        versus = f"{peer_time:.1f} | {peer_time / time:.2f}" if peer_time else "|"
        print(
            f"| {case} | {case.bytes_read / 1e6:.1f} | {ours} | {share:.0%} | {versus} |",
            flush=True,
        )
        if peer_time and row in cases.FORMATS:
            format_ratios.append(peer_time / time)
    if format_ratios:
        mean = statistics.geometric_mean(format_ratios)
        print(f"\nGeometric mean over {len(format_ratios)} formats: {mean:.2f}")


def main() -> None:
    arguments = _arguments()
    runner = Runner()
    for tokens in arguments.tokens:
        _print_table(runner, tokens, arguments)


main()
