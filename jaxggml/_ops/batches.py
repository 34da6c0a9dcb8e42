"""Folds the batch axes of a product, its own or vmap's, into `[G, M, K]` times `[G, N, K]`.

The `inputs` of a product are the arrays with one row for each token: `x`, and perhaps its scale.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax

from jaxggml._ops import product
from jaxggml._ops.primitive import map_batch, merge_batch, with_batch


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


def mapped(
    multiply: Callable[..., jax.Array], size: int, batched: Any, inputs: Any, stacks: Any
) -> jax.Array:
    """The batching rule of `multiply(inputs, *stacks)`: more tokens, or else more matrices."""
    count, tokens = jax.tree.leaves(inputs)[0].shape[-3:-1]
    if not any(jax.tree.leaves(batched[1:])):

        def as_tokens(x: jax.Array) -> jax.Array:
            return x.swapaxes(0, 1).reshape(count, size * tokens, x.shape[-1])

        y = multiply(jax.tree.map(as_tokens, inputs), *stacks)
        return y.reshape(count, size, tokens, y.shape[-1]).swapaxes(0, 1)
    if whole := product.batched_stacks(size, batched[1:], stacks):
        y = multiply(*merge_batch((with_batch(size, batched[0], inputs), *whole)))
        return y.reshape(size, count, *y.shape[1:])
    return map_batch(multiply, batched, (inputs, *stacks))
