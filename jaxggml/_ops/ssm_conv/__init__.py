"""`ssm_conv`: a causal convolution of each channel, which continues from a state."""

from __future__ import annotations

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks
from jaxggml._ops import recurrent
from jaxggml._ops.ssm_conv.operation import SsmConv

_OP = "ssm_conv"


def ssm_conv(
    x: ArrayLike,
    weight: ArrayLike,
    state: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    query_starts: ArrayLike | None = None,
    slots: ArrayLike | None = None,
    preferred_element_type: DTypeLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """A causal depthwise convolution, as it comes before a delta net or a state-space layer.

    Args:
        x: `[B, T, C]`, or `[tokens, C]` with `query_starts`.
        weight: `[C, W]`. The last tap meets the newest token.
        state: `[B, W - 1, C]`, the tokens before `x`, oldest first. It is written in place.
        bias: `[C]`.
        lengths: A scalar or `[B]`. The tokens from there on give zeros, and leave the state alone.
        query_starts: `[B + 1]`. Sequence b has the tokens from entry b up to entry b + 1.
        slots: `[B]`, each sequence's place in a `state` of any length. No two may be equal. One
            that is out of range starts from zeros, and stores nothing.
        preferred_element_type: The result's type; by default that of `x`.

    Returns:
        The result, in the shape of `x`, and the new state.
    """
    named = {"x": x, "weight": weight, "state": state}
    x, weight, state = (checks.as_floats(_OP, name, array) for name, array in named.items())
    rank, tokens = (3, "B, T") if query_starts is None else (2, "tokens")
    if not (
        (x.ndim, weight.ndim) == (rank, 2)
        and weight.shape[0] == x.shape[-1]
        and state.shape[1:] == (weight.shape[1] - 1, x.shape[-1])
    ):
        raise ValueError(
            f"{_OP}: needs x [{tokens}, C], weight [C, W] and state [B, W - 1, C], "
            f"got {x.shape}, {weight.shape} and {state.shape}"
        )
    bias = None if bias is None else checks.as_floats(_OP, "bias", bias)
    if bias is not None and bias.shape != x.shape[-1:]:
        raise ValueError(f"{_OP}: bias must have shape {x.shape[-1:]}, got {bias.shape}")
    call = SsmConv(
        x=x,
        weight=weight,
        bias=bias,
        state=state,
        dtype=checks.result_dtype(_OP, x, preferred_element_type),
        **recurrent.as_sequences(_OP, x.shape[:-1], state.shape[0], lengths, query_starts, slots),
    )
    results: recurrent.Results = recurrent.called(call)
    return results
