"""`gated_delta_net`: linear attention whose state decays, and is corrected by the delta rule."""

from __future__ import annotations

import math

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxggml._core import checks
from jaxggml._core.checks import PrecisionLike
from jaxggml._ops import recurrent
from jaxggml._ops.gated_delta_net.operation import GatedDeltaNet

_OP = "gated_delta_net"


def gated_delta_net(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    state: ArrayLike,
    *,
    scale: float | None = None,
    lengths: ArrayLike | None = None,
    tiled_heads: bool = False,
    query_starts: ArrayLike | None = None,
    slots: ArrayLike | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Takes each head's state S through the tokens in turn:

        S = exp(g) * S
        S += beta * outer(k, v - S.T @ k)
        o = scale * S.T @ q

    Args:
        q: `[B, T, Hk, Dk]`. With `query_starts`, one axis of tokens takes the place of B and T,
            here and in the next four.
        k: Likewise. Models give both a length of 1 first, which keeps the state bounded.
        v: `[B, T, Hv, Dv]`, where Hk divides Hv.
        g: `[B, T, Hv]`, the logarithm of the decay, so at most 0.
        beta: `[B, T, Hv]`, the strength of the correction.
        state: `float32[B, Hv, Dk, Dv]`. It is written in place.
        scale: By default `1 / sqrt(Dk)`.
        lengths: A scalar or `[B]`. The tokens from there on give zeros, and leave the state alone.
        tiled_heads: Whether value head h uses key head `h % Hk`, as in GGUF files, rather than
            `h // (Hv / Hk)`.
        query_starts: As in `ssm_conv`.
        slots: As in `ssm_conv`.
        precision: As in `mul_mat`.
        preferred_element_type: The result's type; by default that of `v`.

    Returns:
        The results `o`, in the shape of `v`, and the new state.
    """
    named = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "state": state}
    arrays = {name: checks.as_floats(_OP, name, x) for name, x in named.items()}
    _check_shapes({name: x.shape for name, x in arrays.items()}, ragged=query_starts is not None)
    q, k, v, g, beta, state = arrays.values()
    if state.dtype.itemsize < 4:
        # Rounding it after every token would lose each small correction.
        raise TypeError(f"{_OP}: state must be float32, got {state.dtype}")
    default_scale = 1 / math.sqrt(q.shape[-1] or 1)
    call = GatedDeltaNet(
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        state=state,
        scale=checks.as_constant(_OP, "scale", default_scale if scale is None else scale),
        tiled_heads=bool(tiled_heads) and q.shape[-2] not in (1, v.shape[-2]),
        exact=checks.is_exact(_OP, precision),
        dtype=checks.result_dtype(_OP, v, preferred_element_type),
        **recurrent.as_sequences(_OP, g.shape[:-1], state.shape[0], lengths, query_starts, slots),
    )
    results: recurrent.Results = recurrent.called(call)
    return results


def _check_shapes(shapes: dict[str, tuple[int, ...]], ragged: bool) -> None:
    q, k, v, g, beta, state = shapes.values()
    rank, tokens = (3, "tokens") if ragged else (4, "B, T")
    given = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    if not (
        len(q) == len(v) == rank
        and (k, v[:-2], g, beta, state[1:]) == (q, q[:-2], v[:-1], g, (v[-2], q[-1], v[-1]))
    ):
        raise ValueError(
            f"{_OP}: needs q and k [{tokens}, Hk, Dk], v [{tokens}, Hv, Dv], g and beta "
            f"[{tokens}, Hv], and state [B, Hv, Dk, Dv]; got {given}"
        )
    if q[-2] == 0 or v[-2] % q[-2]:
        raise ValueError(f"{_OP}: the key heads must divide the value heads; got {given}")
