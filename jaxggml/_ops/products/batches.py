"""Folds the batch axes of a product into `[G, M, K]` times `[G, N, K]`.

The `inputs` of a product are the arrays with one row for each token: `x`, and perhaps its scale.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax


def check_shapes(op: str, w: tuple[int, ...], x: tuple[int, ...]) -> None:
    if x[-1:] != w[-1:]:
        raise ValueError(f"{op}: the last axes must agree, got w of shape {w} and x of {x}")
    if len(w) > 2 and len(x) != len(w):
        raise ValueError(f"{op}: batched w of shape {w} needs x of the same rank, got {x}")
    if any(b_x % b_w if b_w else b_x for b_w, b_x in zip(w[:-2], x, strict=False)):
        raise ValueError(f"{op}: each batch axis of w {w} must divide that of x {x}")


def by_matrix(
    multiply: Callable[..., jax.Array], w: tuple[int, ...], inputs: tuple[Any, ...]
) -> jax.Array:
    """Calls `multiply(*inputs)` with each input's rows grouped by the matrix that they meet."""
    *batch, n, _ = w
    rows = inputs[0].shape[:-1]
    # Split each batch axis of x into (matrix, sharer), then bring the sharers beside the tokens.
    # That moves nothing unless an axis with sharers comes before one with several matrices.
    split = [d for b, size in zip(batch, rows, strict=False) for d in (b, size // max(b, 1))]
    split.append(math.prod(rows[len(batch) :]))
    matrices, sharers = range(0, len(split) - 1, 2), range(1, len(split) - 1, 2)
    order = [*matrices, *sharers, len(split) - 1, len(split)]
    grouped = [split[axis] for axis in order[:-1]]
    folded = math.prod(batch), math.prod(grouped[len(batch) :])

    def fold(x: jax.Array) -> jax.Array:
        return x.reshape(*split, x.shape[-1]).transpose(order).reshape(*folded, x.shape[-1])

    y = multiply(*map(fold, inputs)).reshape(*grouped, n)
    return y.transpose([order.index(i) for i in range(len(order))]).reshape(*rows, n)
