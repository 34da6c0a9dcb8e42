"""mul_mat_id beside ggml, under skewed routing and across changes of kernel, and a whole block."""

from __future__ import annotations

import dataclasses
from typing import Any

from benchmarks.cases import EXPERTS, Case
from benchmarks.runner import Runner, run_parts
from benchmarks.tables import print_header, print_row

_TABLE = [1, 8, 32, 512, 4096]
_EDGES = [8, 14, 22, 42, 86, 256]  # Each is timed beside the next size.
_BLOCK_TOKENS = [1, 8, 512]


def _times(runner: Runner, base: Case, tokens: list[int], **changes: Any) -> list[float]:
    changes = {"dtype": "bfloat16", **changes}
    cases = [dataclasses.replace(base, tokens=count, **changes) for count in tokens]
    return [own for own, _ in runner.times(cases, with_peer=False)]


def _table(runner: Runner) -> None:
    print_header(_TABLE)
    for base in EXPERTS:
        print_row(str(base), _times(runner, base, _TABLE))
        cases = [dataclasses.replace(base, tokens=count) for count in _TABLE]
        wide, ggml = zip(*runner.times(cases), strict=True)
        print_row("float32", wide)
        print_row("ggml", ggml)


def _skew(runner: Runner) -> None:
    print_header(_TABLE[1:])
    for base in EXPERTS:
        for skew in ("tokens", "ids"):
            print_row(f"{base}, half the {skew}", _times(runner, base, _TABLE[1:], skew=skew))


def _steps(runner: Runner) -> None:
    print_header(sizes := [size + more for size in _EDGES for more in (0, 1)])
    for base in EXPERTS:
        print_row(str(base), _times(runner, base, sizes, most_rounds=8))


def _block(runner: Runner) -> None:
    print_header(_BLOCK_TOKENS)
    for dtype in ("bfloat16", "float32"):
        times = _times(runner, EXPERTS[0], _BLOCK_TOKENS, block=True, dtype=dtype)
        print_row(f"route and moe, {EXPERTS[0]}, {dtype}", times)


run_parts("experts", __doc__, {"table": _table, "skew": _skew, "steps": _steps, "block": _block})
