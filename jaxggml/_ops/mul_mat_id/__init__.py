"""`mul_mat_id`: each token times the experts chosen for it."""

from __future__ import annotations

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks
from jaxggml._core.checks import PrecisionLike, Weights
from jaxggml._core.eager import checked_once
from jaxggml._ops.mul_mat_id.operation import MulMatId
from jaxggml._ops.products.base import STATIC_KEYWORDS, as_glu, as_stacks


@checked_once(*STATIC_KEYWORDS)
def mul_mat_id(
    w: Weights,
    x: ArrayLike,
    ids: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    gate: Weights | None = None,
    gate_bias: ArrayLike | None = None,
    glu: str = "swiglu",
    glu_alpha: float | None = None,
    glu_limit: float | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> jax.Array:
    """`mul_mat` of each token with each of its k experts. The keywords are those of `mul_mat`.

    Args:
        w: Experts `[E, N, K]`. Biases are `[E, N]`.
        x: Activations `[*T, K]` or `[*T, 1, K]`, shared by a token's experts, or `[*T, k, K]`.
        ids: The experts, `[*T, k]`. They may repeat. One outside `[0, E)` gives a row of zeros.

    Returns:
        `[*T, k, N]`.
    """
    op = "mul_mat_id"
    up, checked_gate = as_stacks(op, w, bias, gate, gate_bias)
    x, ids = checks.as_floats(op, "x", x), checks.as_ids(op, ids)
    check_shapes(op, up.shape, x.shape, ids.shape)
    return MulMatId(
        w=up,
        gate=checked_gate,
        x=by_job(x, ids),
        ids=ids,
        glu=as_glu(op, gate is not None, glu, glu_alpha, glu_limit),
        exact=checks.is_exact(op, precision),
        dtype=checks.result_dtype(op, x, preferred_element_type),
    )()


def check_shapes(op: str, w: tuple[int, ...], x: tuple[int, ...], ids: tuple[int, ...]) -> None:
    if len(w) != 3:
        raise ValueError(f"{op}: w must be [experts, N, K], got shape {w}")
    if not ids:
        raise ValueError(f"{op}: ids must be [*tokens, k], got a scalar")
    allowed = dict.fromkeys([(*ids[:-1], w[2]), (*ids[:-1], 1, w[2]), (*ids, w[2])])
    if x not in allowed:
        raise ValueError(
            f"{op}: for w of shape {w} and ids of {ids}, x must have shape "
            f"{' or '.join(map(str, allowed))}, got {x}"
        )


def by_job(x: jax.Array, ids: jax.Array) -> jax.Array:
    """With an axis for the token's experts, which has the size 1 if they share their row."""
    return x if x.ndim > ids.ndim else x.reshape(*x.shape[:-1], 1, x.shape[-1])
