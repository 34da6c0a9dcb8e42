"""Prints times as a Markdown table with a column for each size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def print_header(sizes: Sequence[object], title: str = "Tokens") -> None:
    print(f"\n| {title} | {' | '.join(map(str, sizes))} |\n|---|{'--:|' * len(sizes)}")


def print_row(name: str, times: Iterable[float]) -> None:
    print(f"| {name} | {' | '.join(f'{time:.1f}' for time in times)} |", flush=True)
