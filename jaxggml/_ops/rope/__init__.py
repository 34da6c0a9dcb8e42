"""`rope`: rotary position embeddings."""

from __future__ import annotations

import operator

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks
from jaxggml._ops.rope.operation import Rope

_OP = "rope"


def rope(
    x: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    *,
    interleaved: bool = False,
    start: int = 0,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """Rotates P pairs of columns of each head, in float32. Other columns stay as they are.

    Args:
        x: `[B, T, H, D]` or `[T, H, D]`.
        cos: `[B, T, P]` or `[T, P]`. A pair `(a, b)` becomes
            `(a * cos - b * sin, a * sin + b * cos)`.
        sin: Likewise.
        interleaved: Whether columns 2i and 2i + 1 pair up, rather than i and P + i.
        start: The column that those are counted from.
        preferred_element_type: The result's type; by default that of `x`.
    """
    x = checks.as_floats(_OP, "x", x)
    if x.ndim not in (3, 4):
        raise ValueError(f"{_OP}: x must be [B, T, H, D] or [T, H, D], got {x.shape}")
    cos, sin, start = as_angles(_OP, "x", x.shape, cos, sin, start)
    call = Rope(
        x=x if x.ndim == 4 else x[None],
        cos=cos,
        sin=sin,
        interleaved=bool(interleaved),
        start=start,
        dtype=checks.result_dtype(_OP, x, preferred_element_type),
    )
    return call() if x.ndim == 4 else call()[0]


def as_angles(
    op: str, name: str, heads: tuple[int, ...], cos: ArrayLike, sin: ArrayLike, start: int
) -> tuple[jax.Array, jax.Array, int]:
    """`cos` and `sin` as `[B or 1, T, P]`, and `start`, for `heads` of shape `[..., T, H, D]`."""
    cos, sin = checks.as_floats(op, "cos", cos), checks.as_floats(op, "sin", sin)
    *rows, tokens, _, columns = heads
    if isinstance(start, jax.core.Tracer) or not 0 <= operator.index(start) <= columns:
        raise ValueError(f"{op}: start must be a static integer from 0 to {columns}, got {start}")
    pairs = (columns - start) // 2
    fits = cos.shape[:-1] in ((tokens,), (1, tokens), (*rows, tokens)) and cos.shape[-1] <= pairs
    if cos.shape != sin.shape or not fits:
        allowed = "".join(f"[{sequences}, {tokens}, P] or " for sequences in rows)
        raise ValueError(
            f"{op}: for {name} of shape {heads}, cos and sin must both be {allowed}[{tokens}, P], "
            f"with P at most {pairs}, got {cos.shape} and {sin.shape}"
        )
    return (cos, sin, int(start)) if cos.ndim == 3 else (cos[None], sin[None], int(start))
