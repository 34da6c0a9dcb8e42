"""Draws the results of `python -m benchmarks.models --json` as bars, ours beside llama.cpp's."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.models import Result

_NAMES = {"llama-3-8b": "Llama 3 8B", "qwen3-30b-a3b": "Qwen3 30B-A3B"}
_COLORS = {"jaxggml": "C0", "llama.cpp": "C1"}
# Text stays text, which is far smaller than outlines, and the same results give the same file.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "font.sans-serif": ["Arial", "DejaVu Sans"]}


def _label(result: Result) -> str:
    name, depth = _NAMES[result["model"]], result["n_depth"]
    return f"{name}\ndepth {depth:,},\n{result['type_k'].upper()} cache" if depth else name


def _panel(axes: Axes, title: str, results: list[Result]) -> None:
    rates = {(_label(result), result["program"]): result["value"] for result in results}
    labels = [label for label, program in rates if program == "llama.cpp"]
    for shift, (program, color) in zip((-0.2, 0.2), _COLORS.items(), strict=True):
        places = [i + shift for i in range(len(labels))]
        heights = [rates[label, program] for label in labels]
        bars = axes.bar(places, heights, 0.38, color=color, label=program)
        axes.bar_label(bars, fmt="{:,.0f}", padding=2)
    axes.set(title=title, yticks=[], ymargin=0.12)
    axes.set_xticks(range(len(labels)), labels)
    axes.tick_params(length=0, pad=6)
    axes.spines[["left", "top", "right"]].set_visible(False)


def draw(results: list[Result], path: Path) -> None:
    speeds = [r for r in results if r["unit"] == "tokens/s" and r.get("n_parallel", 1) == 1]
    if {result["program"] for result in speeds} != set(_COLORS):
        raise SystemExit("the chart needs speeds of both programs")
    decode, prompt = ([r for r in speeds if r[size]] for size in ("n_gen", "n_prompt"))
    with matplotlib.rc_context(_STYLE):
        figure = Figure((8, 3.6), layout="constrained")
        left, right = figure.subplots(1, 2, width_ratios=(3, 2.3), gridspec_kw={"wspace": 0.1})
        _panel(left, "Decode, tokens/s", decode)
        _panel(right, "4,096-token prompt, tokens/s", prompt)
        figure.legend(
            *left.get_legend_handles_labels(),
            title=f"Q4_K_M files, {speeds[0]['device']}",
            loc="outside lower center",
            ncols=2,
            frameon=False,
        )
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models_chart", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file")
    parser.add_argument("--plot", type=Path, default=Path("docs/models.svg"))
    arguments = parser.parse_args()
    draw(json.loads(arguments.results.read_text()), arguments.plot)


if __name__ == "__main__":
    main()
