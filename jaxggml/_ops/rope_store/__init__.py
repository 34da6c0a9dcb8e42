"""`rope_store`: all that lies between the Q, K and V products and attention."""

from __future__ import annotations

from typing import TypeVar, cast

import jax
from jax.typing import ArrayLike

from jaxggml._core import checks, stack
from jaxggml._core.array import QuantizedArray
from jaxggml._core.stack import Stack, Table
from jaxggml._ops.hadamard import VALUE_WIDTH, is_in_blocks, key_width
from jaxggml._ops.quantize import check_writable
from jaxggml._ops.rms_norm import as_gain
from jaxggml._ops.rope_store.operation import RopeStore

Keys = TypeVar("Keys", bound=Table)
Values = TypeVar("Values", bound=Table)

_OP = "rope_store"


def rope_store(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    keys: Keys,
    values: Values,
    *,
    cos: ArrayLike,
    sin: ArrayLike,
    offset: ArrayLike = 0,
    lengths: ArrayLike | None = None,
    interleaved: bool = False,
    q_norm: ArrayLike | None = None,
    k_norm: ArrayLike | None = None,
    eps: float = 1e-6,
    hadamard: bool = False,
) -> tuple[jax.Array, Keys, Values]:
    """Normalizes and rotates `q` and `k`, then writes `k` and `v` to their caches.

    Like `set_rows`, it writes in place, and drops what falls outside the cache.

    Args:
        q: `[B, T, H, D]`.
        k: `[B, T, Hkv, D]`.
        v: `[B, T, Hkv, Dv]`.
        keys: `[B, S, Hkv, D]`, in any type that `set_rows` writes.
        values: `[B, S, Hkv, Dv]`, likewise.
        cos: `[B, T, P]` or `[T, P]`, for the P pairs in a head's first 2P columns. A pair `(a, b)`
            becomes `(a * cos - b * sin, a * sin + b * cos)`, and other columns stay as they are.
        sin: Likewise.
        offset: Token t goes to position `offset + t`. A scalar or `[B]`.
        lengths: A scalar or `[B]`. The tokens from there on are not written.
        interleaved: Whether columns 2i and 2i + 1 pair up, rather than i and P + i.
        q_norm: `[D]`: the gain of an `rms_norm` of each query head, before the rotation.
        k_norm: The same for the keys.
        eps: That of both norms.
        hadamard: Whether to multiply what goes into a block format by a Hadamard matrix, and fit
            each block's step, which makes that cache more accurate. `q` follows the keys. Attend
            with `flash_attn(..., hadamard=True)`.

    Returns:
        The new `q`, `keys` and `values`.
    """
    q, k, v = (checks.as_floats(_OP, name, x) for name, x in {"q": q, "k": k, "v": v}.items())
    caches = checks.as_weights(_OP, "keys", keys), checks.as_weights(_OP, "values", values)
    _check_heads(q.shape, k.shape, v.shape, *caches)
    cos, sin = checks.as_floats(_OP, "cos", cos), checks.as_floats(_OP, "sin", sin)
    _check_angles(cos.shape, sin.shape, q.shape)
    sequences, tokens, _, columns = q.shape
    offsets = checks.per_sequence(_OP, "offset", offset, sequences)
    counts = checks.per_sequence(_OP, "lengths", tokens if lengths is None else lengths, sequences)
    new_q, *written = RopeStore(
        q=q,
        k=k,
        v=v,
        keys=Stack.of(caches[0]),
        values=Stack.of(caches[1]),
        cos=cos if cos.ndim == 3 else cos[None],
        sin=sin if sin.ndim == 3 else sin[None],
        offset=offsets,
        lengths=counts,
        q_norm=None if q_norm is None else as_gain(_OP, "q_norm", q_norm, columns),
        k_norm=None if k_norm is None else as_gain(_OP, "k_norm", k_norm, columns),
        interleaved=bool(interleaved),
        epsilon=checks.as_constant(_OP, "eps", eps, lowest=0),
        k_hadamard=max(key_width(columns), 1) if hadamard and is_in_blocks(caches[0]) else 1,
        v_hadamard=VALUE_WIDTH if hadamard and is_in_blocks(caches[1]) else 1,
    )()
    new_keys, new_values = map(stack.with_data, caches, written)
    return new_q, cast(Keys, new_keys), cast(Values, new_values)


def _check_heads(
    q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], keys: Table, values: Table
) -> None:
    if not (len(q) == len(k) == len(v) == 4 and (q[:2], q[3], v[:3]) == (k[:2], k[3], k[:3])):
        raise ValueError(
            f"{_OP}: needs q [B, T, H, D], k [B, T, Hkv, D] and v [B, T, Hkv, Dv], "
            f"got {q}, {k} and {v}"
        )
    for name, cache, new in (("keys", keys, k), ("values", values, v)):
        if cache.ndim != 4 or (cache.shape[0], *cache.shape[2:]) != (new[0], *new[2:]):
            raise ValueError(
                f"{_OP}: {name} must be [{new[0]}, S, {new[2]}, {new[3]}], got {cache.shape}"
            )
        checks.row_axis(_OP, cache.shape, 1)
        if isinstance(cache, QuantizedArray):
            check_writable(_OP, cache.shape, cache.qtype)


def _check_angles(cos: tuple[int, ...], sin: tuple[int, ...], q: tuple[int, ...]) -> None:
    sequences, tokens, _, columns = q
    fits = cos[:-1] in ((tokens,), (1, tokens), (sequences, tokens)) and 2 * cos[-1] <= columns
    if cos != sin or not fits:
        raise ValueError(
            f"{_OP}: for q of shape {q}, cos and sin must both be [{sequences}, {tokens}, P] or "
            f"[{tokens}, P], with P at most {columns // 2}, got {cos} and {sin}"
        )
