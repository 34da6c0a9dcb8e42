"""Sizes that may be symbolic, as a batch is under `jax.export`."""

from __future__ import annotations

import jax
from jax.export import is_symbolic_dim as is_symbolic

__all__ = ["exceeds", "is_symbolic", "known_or", "least"]


def exceeds(size: int, limit: int) -> bool:
    """Whether that is certain."""
    return not is_symbolic(size) and size > limit


def known_or(size: int, guess: int) -> int:
    """For a choice that affects speed, but not results."""
    return guess if is_symbolic(size) else size


def least(a: int, b: int) -> int:
    smaller: int = jax.core.min_dim(a, b)
    return smaller
