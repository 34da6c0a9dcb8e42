"""Time against tokens for one format, beside ggml, XLA's dense dot, FP8 and the roofline."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.cases import Case
from benchmarks.runner import Runner
from benchmarks.tables import print_header, print_row
from jaxggml import QType

_TABLE = [1, 4, 8, 16, 32, 128, 512, 4096]
# Where the kernel, its tiles or their count can change, with the next size of each.
_EDGES = [1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 256, 384, 512, 768, 895, 1024, 2048, 4095]

Curve = dict[int, float]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tokens", description=__doc__)
    parser.add_argument("--format", type=QType, default=QType.Q4_K)
    parser.add_argument("--plot", type=Path, default=Path("docs/tokens.svg"))
    return parser.parse_args()


def _measure(base: Case) -> dict[str, Curve]:
    runner = Runner()

    def curves(sizes: list[int], case: Case, with_peer: bool = False) -> tuple[Curve, Curve]:
        cases = [dataclasses.replace(case, tokens=tokens) for tokens in sizes]
        times = dict(zip(sizes, runner.times(cases, with_peer), strict=True))
        return {m: own for m, (own, _) in times.items()}, {m: t for m, (_, t) in times.items() if t}

    fp8 = dataclasses.replace(base, qtype=QType.F8_E4M3, fp8_scale=())
    tiled = dataclasses.replace(fp8, fp8_scale=(base.n // 128, base.k // 128))
    wide, ggml = curves(_TABLE, dataclasses.replace(base, dtype="float32"), with_peer=True)
    return {
        "jaxggml": curves(sorted({*_TABLE, *_EDGES, *(m + 1 for m in _EDGES)}), base)[0],
        "jaxggml, float32 activations": wide,
        "ggml": ggml,
        "XLA's dense bfloat16": curves(_TABLE, dataclasses.replace(base, qtype=QType.BF16))[0],
        "bfloat16 roofline": {m: _roofline(base, m) for m in range(1, _TABLE[-1] + 1)},
        "fp8_matmul": curves(_TABLE, fp8)[0],
        "fp8_matmul, tile scales": curves(_TABLE, tiled)[0],
    }


def _roofline(base: Case, tokens: int) -> float:
    return dataclasses.replace(base, tokens=tokens).roofline() * 1e6


def _print_cliffs(times: Curve) -> None:
    print("\nAll sizes:", ", ".join(f"{m}: {time:.1f}" for m, time in times.items()))
    step, m = max((times[m + 1] / times[m], m) for m in _EDGES)
    print(f"One more token costs at most {step - 1:.0%} more, after {m}.")
    excess, few, many = max(
        (times[a] / times[b], a, b) for a, b in itertools.combinations(times, 2)
    )
    print(f"Fewer tokens take at most {excess - 1:.0%} longer: {few} against {many}.")


def _plot(curves: dict[str, Curve], title: str, path: Path) -> None:
    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    styles = {
        "ggml": "o-C1",
        "XLA's dense bfloat16": "o-C2",
        "jaxggml": ".-C0",
        "bfloat16 roofline": "--k",
    }
    for name, style in styles.items():
        axes.loglog(list(curves[name]), list(curves[name].values()), style, label=name)
    axes.set(title=title, xlabel="Tokens", ylabel="µs")
    axes.set_xticks(ticks := [4**i for i in range(7)], map(str, ticks))
    axes.set_yticks(ticks := [10, 30, 100, 300, 1000, 3000], map(str, ticks))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    arguments = _arguments()
    base = Case(arguments.format, dtype="bfloat16")
    curves = _measure(base)
    print_header(_TABLE)
    for name, times in curves.items():
        if times:
            print_row(name, (times[m] for m in _TABLE))
    _print_cliffs(curves["jaxggml"])
    _plot(curves, f"{base.qtype}, N = {base.n}, K = {base.k}", arguments.plot)


main()
