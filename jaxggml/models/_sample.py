"""Drawing the next tokens from logits, on the device."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml.models import _checks

_GROUP = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """As in llama.cpp, top-k, top-p and min-p cut in that order, and the temperature comes last."""

    keys: jax.Array  # [B]
    temperature: jax.Array
    log_min_p: jax.Array
    top_p: jax.Array | None  # None spares the search.
    top_k: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls, batch: int, *, temperature: float, top_k: int, top_p: float, min_p: float, seed: int
    ) -> Sampler:
        temperature = _checks.number("temperature", temperature, 0)
        top_p, min_p = _checks.number("top_p", top_p, 0, 1), _checks.number("min_p", min_p, 0, 1)
        seed = _checks.integer("seed", seed, 0, 2**32 - 1)
        # A sequence's draws depend on its row, but not on the batch's size or the other rows.
        words = jnp.array([(row, seed) for row in range(batch)], jnp.uint32)
        return cls(
            keys=jax.random.wrap_key_data(words, impl="threefry2x32"),
            temperature=jnp.float32(temperature),
            log_min_p=jnp.float32(math.log(min_p) if min_p else -math.inf),
            top_p=jnp.float32(top_p) if top_p < 1 else None,
            top_k=_checks.integer("top_k", top_k, 0),
        )

    def __call__(
        self, logits: jax.Array, positions: jax.Array, suppressed: tuple[int, ...] = ()
    ) -> jax.Array:
        """An id for each row of `[B, V]`, or -1 if its logits are not all finite."""
        finite = jnp.isfinite(logits).all(axis=1)
        if suppressed:
            logits = jnp.where(np.isin(np.arange(logits.shape[1]), suppressed), -jnp.inf, logits)
        keys = jax.vmap(jax.random.fold_in)(self.keys, positions)
        return jnp.where(finite, jax.vmap(self._draw)(logits, keys), -1)

    def _draw(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        # XLA may fuse a product that made the logits into this difference, without its rounding.
        # The best logit would then fall behind itself.
        best = logits.max()
        behind, ids = jnp.where(logits < best, logits - best, 0), None
        if 0 < self.top_k < len(logits):
            behind, ids = jax.lax.top_k(behind, self.top_k)
        kept = (behind >= self.log_min_p) & (behind > -jnp.inf)
        if self.top_p is not None:
            kept &= _nucleus(behind, self.top_p, is_sorted=ids is not None)
        scaled = jnp.where(behind < 0, behind / self.temperature, 0)  # The divisor may be zero.
        choice = _choose(jnp.where(kept, scaled, -jnp.inf), key, self.temperature > 0)
        return choice if ids is None else ids[choice]


def _nucleus(behind: jax.Array, top_p: jax.Array, is_sorted: bool) -> jax.Array:
    """Marks the likeliest token, and each one whose betters together fall short of `top_p`."""
    shares = jax.nn.softmax(behind)
    if is_sorted:
        return behind >= jnp.where(jnp.cumsum(shares) - shares < top_p, behind, 0).min()
    # Sorting a vocabulary is slow. Positive floats order as their bits do, so this finds the widest
    # gap to the best logit that is still inside, three bits at a time.
    gaps = jax.lax.bitcast_convert_type(jnp.abs(behind), jnp.int32)
    widest = jnp.int32(0)
    for shift in (28, 25, 22, 19, 16, 13, 10, 7, 4, 1, 0):
        trials = widest + (jnp.arange(1, 8, dtype=jnp.int32) << shift)
        better = jnp.where(gaps < trials[:, None], shares, 0).sum(axis=1)
        widest = jnp.where(better < top_p, trials, widest).max()
    return jnp.less_equal(gaps, widest)


def _choose(scores: jax.Array, key: jax.Array, at_random: jax.Array) -> jax.Array:
    """A draw from the softmax of `scores`, whose best is 0, or else the first that is finite.

    The largest score plus Gumbel noise is such a draw, but noise for a whole vocabulary takes a
    CPU as long as a small model does. So this draws a group, and then one of its members.
    """
    groups = jnp.pad(scores, (0, -len(scores) % _GROUP), constant_values=-jnp.inf)
    groups = groups.reshape(-1, _GROUP)
    noise = jax.random.gumbel(key, (_GROUP + len(groups),), jnp.float32)

    def best(scores: jax.Array, noise: jax.Array) -> jax.Array:
        return jnp.argmax(jnp.where(at_random, scores + noise, scores > -jnp.inf))

    group = best(jnp.log(jnp.exp(groups).sum(axis=1)), noise[_GROUP:])
    return (group * _GROUP + best(groups[group], noise[:_GROUP])).astype(jnp.int32)
