"""`rope_store`: all that lies between the Q, K and V products and attention."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxggml._array import QuantizedArray
from jaxggml._ops import logits, operands
from jaxggml._ops.hadamard import VALUE_WIDTH, is_in_blocks, key_width, transform
from jaxggml._ops.primitive import Kernels, Operation, map_batch, merge_batch, presence, with_batch
from jaxggml._ops.quantize import check_writable
from jaxggml._ops.rms_norm import as_gain, normalize
from jaxggml._ops.set_rows import Table, data_and_scale, set_rows_p, with_data
from jaxggml._sharding import rules, sharded

Keys = TypeVar("Keys", bound=Table)
Values = TypeVar("Values", bound=Table)
Results = tuple[jax.Array, jax.Array, jax.Array]

_OP = "rope_store"
_MOST_NATIVE_COLUMNS = 1024  # See kMostRopeColumns.


class _Sequences(NamedTuple):
    """The operands with an axis of sequences, in the order of `Call::rope_store`."""

    keys: Table
    values: Table
    q: jax.Array
    k: jax.Array
    v: jax.Array
    cos: jax.Array  # From here on, that axis may be 1.
    sin: jax.Array
    offsets: jax.Array
    lengths: jax.Array


class _Gains(NamedTuple):
    q: jax.Array | None
    k: jax.Array | None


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
    q, k, v = (operands.as_floats(_OP, name, x) for name, x in {"q": q, "k": k, "v": v}.items())
    caches = operands.as_weights(_OP, "keys", keys), operands.as_weights(_OP, "values", values)
    _check_heads(q.shape, k.shape, v.shape, *caches)
    cos, sin = operands.as_floats(_OP, "cos", cos), operands.as_floats(_OP, "sin", sin)
    _check_angles(cos.shape, sin.shape, q.shape)
    sequences, tokens, _, columns = q.shape
    offsets = operands.per_sequence(_OP, "offset", offset, sequences)
    counts = operands.per_sequence(
        _OP, "lengths", tokens if lengths is None else lengths, sequences
    )
    gains = _Gains(
        None if q_norm is None else as_gain(_OP, "q_norm", q_norm, columns),
        None if k_norm is None else as_gain(_OP, "k_norm", k_norm, columns),
    )
    results: tuple[jax.Array, Keys, Values] = _rope_store(
        _Sequences(*caches, q, k, v, cos, sin, offsets, counts),
        gains,
        bool(interleaved),
        logits.constant(_OP, "eps", eps, lowest=0),
        max(key_width(columns), 1) if hadamard and is_in_blocks(caches[0]) else 1,
        VALUE_WIDTH if hadamard and is_in_blocks(caches[1]) else 1,
    )
    return results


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
        operands.row_axis(_OP, cache.shape, 1)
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


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5), inline=True)
@sharded(rules.rope_store)
def _rope_store(
    given: _Sequences,
    gains: _Gains,
    interleaved: bool,
    epsilon: float,
    k_hadamard: int,
    v_hadamard: int,
) -> Any:
    q, k, v = operands.for_kernels((given.q, given.k, given.v))
    cos, sin = (operands.fold(x).astype(jnp.float32) for x in (given.cos, given.sin))
    keys, values, q = rope_store_p(
        given._replace(q=q, k=k, v=v, cos=cos, sin=sin),
        jax.tree.map(lambda gain: gain.astype(jnp.float32), gains),
        interleaved=interleaved,
        epsilon=epsilon,
        k_hadamard=k_hadamard,
        v_hadamard=v_hadamard,
    )
    return q.astype(given.q.dtype), with_data(given.keys, keys), with_data(given.values, values)


def _result(s: _Sequences, gains: _Gains, **static: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
    results = data_and_scale(s.keys)[0], data_and_scale(s.values)[0], s.q
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results)


def plain(
    s: _Sequences,
    gains: _Gains,
    *,
    interleaved: bool,
    epsilon: float,
    k_hadamard: int,
    v_hadamard: int,
) -> Results:
    cos, sin, pairs = s.cos[:, :, None], s.sin[:, :, None], s.cos.shape[2]

    def rotate(x: jax.Array, gain: jax.Array | None) -> jax.Array:
        x = x.astype(jnp.float32) if gain is None else normalize(x, gain, epsilon)
        turning, rest = jnp.split(x, [2 * pairs], axis=-1)
        a, b = (
            (turning[..., 0::2], turning[..., 1::2]) if interleaved else jnp.split(turning, 2, -1)
        )
        turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if interleaved else -2)
        return transform(jnp.concatenate([turned.reshape(turning.shape), rest], -1), k_hadamard)

    steps = jnp.arange(s.q.shape[1], dtype=jnp.int32)[None]
    # A sum that overflows is negative, so it is dropped too.
    positions = jnp.where(steps < s.lengths[:, None], s.offsets[:, None] + steps, -1)
    positions = jnp.broadcast_to(positions, s.q.shape[:2])
    return (
        set_rows_p(s.keys, positions, rotate(s.k, gains.k), axis=1, fitted=k_hadamard > 1),
        set_rows_p(s.values, positions, transform(s.v, v_hadamard), axis=1, fitted=v_hadamard > 1),
        rotate(s.q, gains.q).astype(s.q.dtype),
    )


def _native(kernels: Kernels, s: _Sequences, gains: _Gains, **static: Any) -> Results:
    k_type, v_type = operands.qtype_of(s.keys), operands.qtype_of(s.values)
    if None in (k_type, v_type) or max(s.k.shape[3], s.v.shape[3]) > _MOST_NATIVE_COLUMNS:
        return plain(s, gains, **static)
    caches, scales = zip(data_and_scale(s.keys), data_and_scale(s.values), strict=True)
    optional = *jax.tree.map(operands.fold, scales), *gains
    keys, values, q = kernels.call(
        _OP,
        _result(s, gains),
        *jax.tree.leaves((caches, s[2:], optional)),
        in_place=2,
        present=presence(optional),
        k_type=k_type,
        v_type=v_type,
        **static,
    )
    return keys, values, q


def _batch(size: int, batched: Any, s: _Sequences, gains: _Gains, **static: Any) -> Any:
    one = functools.partial(rope_store_p, **static)
    if any(batched[1]):
        return map_batch(one, batched, (s, gains))
    s = with_batch(size, batched[0], s)
    leading = s.q.shape[:2]
    s = jax.tree.map(lambda x: jnp.broadcast_to(x, (*leading, *x.shape[2:])), s)
    return tuple(x.reshape(*leading, *x.shape[1:]) for x in one(merge_batch(s), gains))


# Gives the new blocks of the keys and the values, without their scales, and the new queries.
# `k_hadamard` and `v_hadamard` are the widths of the Hadamard matrices, or 1 for none.
rope_store_p: Operation[Results] = Operation(
    _OP, result=_result, plain=plain, native=_native, batch=_batch
)
