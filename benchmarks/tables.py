"""Prints the card, and times as a Markdown table with a column for each size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import jax

import jaxggml as jg


def describe_card() -> str:
    """What the times are of. Exits if there is no card."""
    path = jg.backend_info()["active"].get("cuda")
    if path is None:
        raise SystemExit("the benchmark needs a CUDA card, and JAX sees none")
    return f"{jax.devices()[0].device_kind}, {path} path, jax {jax.__version__}"


def print_header(sizes: Sequence[object], title: str = "Tokens") -> None:
    print(f"\n| {title} | {' | '.join(map(str, sizes))} |\n|---|{'--:|' * len(sizes)}")


def print_row(name: str, times: Iterable[float]) -> None:
    print(f"| {name} | {' | '.join(f'{time:.1f}' for time in times)} |", flush=True)
