"""Drawing the next tokens from logits, on the device."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxggml.models import _checks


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

    def __call__(self, logits: jax.Array, positions: jax.Array) -> jax.Array:
        """An id for each row of `[B, V]`, or -1 if its logits are not all finite."""
        return jax.vmap(self._draw)(logits, jax.vmap(jax.random.fold_in)(self.keys, positions))

    def _draw(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        behind, ids = logits - logits.max(), None
        if 0 < self.top_k < len(logits):
            behind, ids = jax.lax.top_k(behind, self.top_k)
        kept = behind >= self.log_min_p
        if self.top_p is not None:
            kept &= _nucleus(behind, self.top_p, is_sorted=ids is not None)
        scaled = jnp.where(behind < 0, behind / self.temperature, 0)  # The divisor may be zero.
        # The largest logit plus Gumbel noise is a draw from the softmax; without, it is greedy.
        noise = _gumbel_if(self.temperature > 0, key, len(kept))
        choice = jnp.argmax(jnp.where(kept, scaled + noise, -jnp.inf)).astype(jnp.int32)
        return jnp.where(jnp.isfinite(logits).all(), choice if ids is None else ids[choice], -1)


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


def _gumbel_if(wanted: jax.Array, key: jax.Array, size: int) -> jax.Array:
    def noise() -> jax.Array:
        return jax.random.gumbel(key, (size,), jnp.float32)

    # A CPU takes milliseconds over the noise, but a GPU would wait for the host to take a branch.
    result: jax.Array = jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond(wanted, noise, lambda: jnp.zeros(size, jnp.float32)),
        default=lambda: jnp.where(wanted, noise(), 0),
    )
    return result
