"""Sizes that may be symbolic, as a batch is under `jax.export`."""

from __future__ import annotations

from collections.abc import Callable

import jax


def is_symbolic(size: int) -> bool:
    return jax.export.is_symbolic_dim(size)


def exceeds(size: int, limit: int) -> bool:
    """Whether that is certain."""
    return not is_symbolic(size) and size > limit


def known_or(size: int, guess: int) -> int:
    """For a choice that affects speed, but not results."""
    return guess if is_symbolic(size) else size


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def least(a: int, b: int) -> int:
    smaller: int = jax.core.min_dim(a, b)
    return smaller


def scratch_bytes(of: Callable[[int], int], count: int, most: int | None = None) -> int:
    """`of(count)`, or for a symbolic count, a bound. Each item needs no more than the first.

    Args:
        most: With `of(1)`, it bounds the scratch for any count.
    """
    if not is_symbolic(count):
        return of(count)
    one = of(1)
    # The count is cut first, because JAX evaluates sizes in 32 bits.
    return one and one * (count if most is None else least(count, most // one + 2))
