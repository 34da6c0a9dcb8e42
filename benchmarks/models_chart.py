"""Draws the results of `python -m benchmarks.models --json` as bars, ours beside llama.cpp's."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.models import Result

_NAMES = {
    "llama-3-8b": "Llama 3 8B",
    "qwen3-30b-a3b": "Qwen3 30B-A3B",
    "qwen3.5-27b": "Qwen3.5 27B",
    "qwen3.5-27b-nvfp4": "Qwen3.5 27B, NVFP4 and FP8",
    "qwen3.5-35b-a3b": "Qwen3.5 35B-A3B",
    "gemma-4-26b-a4b": "Gemma 4 26B-A4B",
    "glm-4.7-flash": "GLM-4.7-Flash",
}
_COLORS = {"jaxggml": "C0", "llama.cpp": "C1"}
# Text stays text, which is far smaller than outlines, and the same results give the same file.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "font.sans-serif": ["Arial", "DejaVu Sans"]}


def _panel(axes: Axes, title: str, results: list[Result]) -> None:
    rates = {(result["model"], result["program"]): result["value"] for result in results}
    models = [model for model in _NAMES if (model, "llama.cpp") in rates]
    for shift, (program, color) in zip((-0.2, 0.2), _COLORS.items(), strict=True):
        places = [i + shift for i in range(len(models))]
        widths = [rates[model, program] for model in models]
        bars = axes.barh(places, widths, 0.38, color=color, label=program)
        axes.bar_label(bars, fmt="{:,.0f}", padding=2)
    axes.set(title=title, xticks=[], xmargin=0.2, yinverted=True)
    axes.set_yticks(range(len(models)), [_NAMES[model] for model in models])
    axes.tick_params(length=0, pad=6)
    axes.spines[["bottom", "top", "right"]].set_visible(False)


def draw(results: list[Result], path: Path) -> None:
    speeds = [r for r in results if r["unit"] == "tokens/s"]
    speeds = [r for r in speeds if r.get("n_parallel", 1) == 1 and r["n_depth"] == 0]
    if {result["program"] for result in speeds} != set(_COLORS):
        raise SystemExit("the chart needs speeds of both programs")
    decode, prompt = ([r for r in speeds if r[size]] for size in ("n_gen", "n_prompt"))
    with matplotlib.rc_context(_STYLE):
        figure = Figure((8, 1.2 + len(decode) / 4), layout="constrained")
        left, right = figure.subplots(1, 2, sharey=True)
        _panel(left, "Decode, tokens/s", decode)
        _panel(right, "4,096-token prompt, tokens/s", prompt)
        figure.legend(
            *left.get_legend_handles_labels(),
            title=f"{speeds[0]['device']}; Q4_K_M unless named",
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
