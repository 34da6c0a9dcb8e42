"""The vmap rule of `flash_attn`, which never broadcasts a cache.

Mapped caches make the batch more sequences, and a shared cache makes it more query heads. Where
neither fits, or a large mask or bias would have to be copied, the batch is a loop.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml._ops import symbolic
from jaxggml._ops.operands import MAX_INDEX
from jaxggml._ops.primitive import map_batch, merge_batch, with_batch

if TYPE_CHECKING:
    from jaxggml._ops.attention import Operands, Results, Rule

Attend = Callable[..., "Results"]

_NUMBERS = ("q_offsets", "q_lengths", "kv_lengths")
_LOGIT_TERMS = ("mask", "bias")
_SEQUENCES, _HEADS = -4, -3  # Their axes in a mask or a bias.
_SMALL = 1 << 20  # Elements of a mask or a bias that may be copied.


def mapped(attend: Attend, size: int, batched: Any, a: Operands, rule: Rule) -> Results:
    sequences, tokens, heads, _ = a.q.shape[-4:]
    counts = sequences * tokens * heads, a.k.data.shape[-3] * batched.k.data
    if not any(symbolic.exceeds(size * count, MAX_INDEX) for count in counts):
        if batched.k.data and batched.v.data:
            if _can_join(size, batched, a, _SEQUENCES, sequences):
                return _as_sequences(attend, size, batched, a, rule)
        else:
            # ALiBi's slopes follow from the number of heads, which cannot be symbolic.
            by_sequence = [getattr(batched, name) for name in ("k", "v", *_NUMBERS)]
            fixed = rule.max_bias or symbolic.is_symbolic(size)
            shared = not fixed and not any(jax.tree.leaves(by_sequence))
            if shared and _can_join(size, batched, a, _HEADS, heads):
                return _as_heads(attend, size, batched, a, rule)
    return map_batch(functools.partial(attend, rule=rule), (batched,), (a,))


def _differing(batched: Any, a: Operands, axis: int) -> dict[str, jax.Array]:
    """The mask and the bias, unless they are the same throughout the batch and `axis`."""
    terms = {name: x for name in _LOGIT_TERMS if (x := getattr(a, name)) is not None}
    return {name: x for name, x in terms.items() if getattr(batched, name) or x.shape[axis] != 1}


def _whole_shape(size: int, x: jax.Array, axis: int, count: int) -> list[int]:
    shape = [size, *x.shape[-4:]]
    shape[axis] = count
    return shape


def _is_cheap(joined: int, given: int) -> bool:
    return joined == given or (not symbolic.is_symbolic(joined) and joined <= _SMALL)


def _can_join(size: int, batched: Any, a: Operands, axis: int, count: int) -> bool:
    return all(
        _is_cheap(math.prod(_whole_shape(size, x, axis, count)), x.size)
        for x in _differing(batched, a, axis).values()
    )


def _as_sequences(attend: Attend, size: int, batched: Any, a: Operands, rule: Rule) -> Results:
    sequences = a.q.shape[-4]
    joined = {
        name: with_batch(size, getattr(batched, name), getattr(a, name)) for name in ("q", "k", "v")
    }
    for name in _NUMBERS:
        if (numbers := getattr(a, name)) is not None:
            joined[name] = jnp.broadcast_to(numbers, (size, sequences))
    for name, x in _differing(batched, a, _SEQUENCES).items():
        joined[name] = jnp.broadcast_to(x, _whole_shape(size, x, _SEQUENCES, sequences))
    call = dataclasses.replace(a, **merge_batch(joined))

    def parted(results: Results) -> Any:
        return jax.tree.map(lambda y: y.reshape(size, sequences, *y.shape[1:]), results)

    if a.sinks is None or not batched.sinks:
        results: Results = parted(attend(call, rule=rule))
        return results
    # The kernels have one sink for all sequences. But a sink only joins the denominator.
    unrounded = dataclasses.replace(rule, dtype=np.dtype(np.float32), residual=True)
    out, own = parted(attend(dataclasses.replace(call, sinks=None), rule=unrounded))
    sinks = a.sinks.astype(jnp.float32)[:, None, None]
    share = jnp.where(own == -jnp.inf, 0, jax.nn.sigmoid(own - sinks))
    residual = jnp.logaddexp(own, sinks) if rule.residual else None
    return (out * share[..., None]).astype(rule.dtype), residual


def _as_heads(attend: Attend, size: int, batched: Any, a: Operands, rule: Rule) -> Results:
    heads = a.q.shape[-2]

    def join(x: jax.Array, axis: int) -> jax.Array:
        """Each head's copies become neighbours, which keeps them on their head of the cache."""
        return jax.lax.collapse(jnp.moveaxis(x, 0, axis + 1), axis, axis + 2)

    def part(y: jax.Array) -> jax.Array:
        return jnp.moveaxis(y.reshape(*y.shape[:2], heads, size, *y.shape[3:]), 3, 0)

    joined: dict[str, Any] = {"q": join(with_batch(size, batched.q, a.q), 2)}
    if a.sinks is not None:
        joined["sinks"] = join(jnp.broadcast_to(a.sinks, (size, heads)), 0)
    for name, x in _differing(batched, a, _HEADS).items():
        joined[name] = join(jnp.broadcast_to(x, _whole_shape(size, x, _HEADS, heads)), 1)
    results: Results = jax.tree.map(part, attend(dataclasses.replace(a, **joined), rule=rule))
    return results
