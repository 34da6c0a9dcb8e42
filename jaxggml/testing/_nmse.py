"""The measure of error in which the operations' limits are stated."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike


def assert_nmse(actual: ArrayLike, expected: ArrayLike, limit: float) -> None:
    """Asserts that the shapes are equal and that Σ(actual - expected)² / Σ expected² ≤ `limit`."""
    __tracebackhide__ = True
    found, wanted = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if found.shape != wanted.shape:
        raise AssertionError(f"the shape is {found.shape}, not {wanted.shape}")
    energy = np.sum(wanted**2)
    if not 0 < energy < np.inf:
        raise ValueError(
            f"assert_nmse: expected must be finite and not all zero; its squares sum to {energy}"
        )
    error = np.sum((found - wanted) ** 2) / energy
    if not error <= limit:
        raise AssertionError(f"NMSE {error:.3g} is above {limit:.3g}")
