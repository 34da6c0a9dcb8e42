"""`rope_store`: all that lies between the Q, K and V products and attention."""

from __future__ import annotations

import functools
from typing import TypeVar, cast

import jax
from jax.typing import ArrayLike

from jaxggml._core import checks, stack
from jaxggml._core.array import QuantizedArray
from jaxggml._core.stack import Stack, Table
from jaxggml._ops import sequences
from jaxggml._ops.hadamard import VALUE_WIDTH, is_in_blocks, key_width
from jaxggml._ops.quantize import check_writable
from jaxggml._ops.rms_norm import as_gain
from jaxggml._ops.rope import as_angles
from jaxggml._ops.rope_store.operation import Results, RopeStore

Keys = TypeVar("Keys", bound=Table)
Values = TypeVar("Values", bound=Table | None)

_OP = "rope_store"


def rope_store(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    keys: Keys,
    values: Values,
    *,
    cos: ArrayLike,
    sin: ArrayLike,
    offset: ArrayLike = 0,
    lengths: ArrayLike | None = None,
    page_table: ArrayLike | None = None,
    query_starts: ArrayLike | None = None,
    interleaved: bool = False,
    start: int = 0,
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
        v: `[B, T, Hkv, Dv]`, or None for latent attention, whose keys hold the values.
        keys: `[B, S, Hkv, D]`, in any type that `set_rows` writes.
        values: `[B, S, Hkv, Dv]`, likewise, or None if `v` is.
        cos: With `sin`, `interleaved` and `start`, as in `rope`.
        offset: Token t goes to position `offset + t`. A scalar or `[B]`.
        lengths: A scalar or `[B]`. The tokens from there on are not written.
        page_table: As in `flash_attn`. The caches are then `[pages, page_size, Hkv, D]`.
        query_starts: As in `flash_attn`. One axis of tokens then takes the place of B and T.
        q_norm: `[D]`: the gain of an `rms_norm` of each query head, before the rotation.
        k_norm: The same for the keys.
        eps: That of both norms.
        hadamard: Whether to multiply what goes into a block format by a Hadamard matrix, and fit
            each block's step, which makes that cache more accurate. `q` follows the keys. Attend
            with `flash_attn(..., hadamard=True)`.

    Returns:
        The new `q`, `keys` and `values`.
    """
    if (v is None) != (values is None):
        raise ValueError(f"{_OP}: pass both v and values or, for latent attention, neither")
    q, k = checks.as_floats(_OP, "q", q), checks.as_floats(_OP, "k", k)
    v = None if v is None else checks.as_floats(_OP, "v", v)
    ragged, paged = query_starts is not None, page_table is not None
    _check_heads(q.shape, k.shape, (k if v is None else v).shape, ragged)
    starts = (
        None if query_starts is None else sequences.as_query_starts(_OP, query_starts, q.shape[0])
    )
    count, columns = q.shape[0] if starts is None else len(starts) - 1, q.shape[-1]

    key_cache = _as_cache("keys", keys, k, None if paged else count)
    value_cache = None
    if v is not None and values is not None:
        value_cache = _as_cache("values", values, v, None if paged else count)
        if paged and value_cache.shape[:2] != key_cache.shape[:2]:
            raise ValueError(
                f"{_OP}: keys and values share a page table, so they must have the same pages; "
                f"got {key_cache.shape} and {value_cache.shape}"
            )
    # Keys that hold the values must turn as values do, for `flash_attn` to turn its result back.
    key_turn = VALUE_WIDTH if v is None else max(key_width(columns), 1)
    cos, sin, start = as_angles(_OP, "q", q.shape, cos, sin, start)
    call = RopeStore(
        q=q,
        k=k,
        v=v,
        keys=Stack.of(key_cache),
        values=None if value_cache is None else Stack.of(value_cache),
        cos=cos,
        sin=sin,
        offset=checks.per_sequence(_OP, "offset", offset, count),
        lengths=sequences.as_lengths(_OP, "lengths", lengths, count, ragged),
        page_table=None if page_table is None else sequences.as_page_table(_OP, page_table, count),
        query_starts=starts,
        q_norm=None if q_norm is None else as_gain(_OP, "q_norm", q_norm, columns),
        k_norm=None if k_norm is None else as_gain(_OP, "k_norm", k_norm, columns),
        interleaved=bool(interleaved),
        start=start,
        epsilon=checks.as_constant(_OP, "eps", eps, lowest=0),
        k_hadamard=key_turn if hadamard and is_in_blocks(key_cache) else 1,
        v_hadamard=VALUE_WIDTH if hadamard and is_in_blocks(value_cache) else 1,
    )
    new_q, new_keys, new_values = _as_one_row(call) if ragged else call()
    if value_cache is not None and new_values is not None:
        values = cast(Values, stack.with_data(value_cache, new_values))
    return new_q, cast(Keys, stack.with_data(key_cache, new_keys)), values


@functools.partial(jax.jit, inline=True)
def _as_one_row(call: RopeStore) -> Results:
    q, k, v = jax.tree.map(lambda x: x[None], (call.q, call.k, call.v))
    new_q, keys, values = call.replace(q=q, k=k, v=v)()
    return new_q[0], keys, values


def _check_heads(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], ragged: bool) -> None:
    rank, tokens = (3, "tokens") if ragged else (4, "B, T")
    if not (len(q) == len(k) == rank and (q[:-2], q[-1], v[:-1]) == (k[:-2], k[-1], k[:-1])):
        raise ValueError(
            f"{_OP}: needs q [{tokens}, H, D], k [{tokens}, Hkv, D] and v [{tokens}, Hkv, Dv], "
            f"got {q}, {k} and {v}"
        )


def _as_cache(name: str, given: Table, new: jax.Array, rows: int | None) -> Table:
    """`rows` is None for a pool of pages."""
    cache = checks.as_weights(_OP, name, given)
    if cache.ndim != 4 or cache.shape[2:] != new.shape[-2:] or rows not in (None, cache.shape[0]):
        leading = "pages, page_size" if rows is None else f"{rows}, S"
        raise ValueError(
            f"{_OP}: {name} must be [{leading}, {new.shape[-2]}, {new.shape[-1]}], "
            f"got {cache.shape}"
        )
    checks.row_axis(_OP, cache.shape, 1)
    if isinstance(cache, QuantizedArray):
        check_writable(_OP, cache.shape, cache.qtype)
    return cache
