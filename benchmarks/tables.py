"""Prints times as a Markdown table with a column for each count of tokens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def print_header(tokens: Sequence[int]) -> None:
    print(f"\n| Tokens | {' | '.join(map(str, tokens))} |\n|---|{'--:|' * len(tokens)}")


def print_row(name: str, times: Iterable[float]) -> None:
    print(f"| {name} | {' | '.join(f'{time:.1f}' for time in times)} |", flush=True)
