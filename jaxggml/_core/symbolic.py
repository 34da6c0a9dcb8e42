"""Sizes that may be symbolic, as a batch is under `jax.export`."""

from __future__ import annotations

import jax


def is_symbolic(size: int) -> bool:
    return type(size) is not int and jax.export.is_symbolic_dim(size)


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


def scratch_bytes(one: int, count: int, most: int | None = None) -> int:
    """A bound on the scratch for `count` items, if none needs more than the `one` of the first.

    Args:
        most: With `one`, it bounds the scratch for any count.
    """
    # The count is cut first, because JAX evaluates sizes in 32 bits.
    return one and one * (count if most is None else least(count, most // one + 2))
