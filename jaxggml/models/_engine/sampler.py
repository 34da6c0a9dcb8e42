"""Drawing the next tokens from logits, on the device."""

from __future__ import annotations

import array
import hashlib
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxggml.models._engine.buckets import power_of_two
from jaxggml.models._engine.sampling import Sampling

Ints = NDArray[np.int32]

_GROUP = 256
_FEWEST_RANKED = 64  # The usual values of `top_k` then share a program.


class Features(NamedTuple):
    """What some row of a step needs. The rest is left out of its program."""

    top_k: int = 0
    top_p: bool = False  # Over the whole vocabulary.
    penalties: bool = False
    logprobs: int = -1  # How many of the best, or -1 for not even the chosen token's.

    @classmethod
    def of(cls, sampling: Sampling, vocabulary: int) -> Features:
        top_k, best = _top_k(sampling, vocabulary), sampling.logprobs
        others = sampling.presence_penalty, sampling.frequency_penalty
        return cls(
            top_k and min(max(power_of_two(top_k), _FEWEST_RANKED), vocabulary),
            bool(sampling.top_p < 1 and not top_k),
            bool(sampling.repetition_penalty != 1 or any(others)),
            -1 if best is None else best and min(power_of_two(best), vocabulary),
        )

    def __or__(self, other: Features) -> Features:
        return Features._make(map(max, self, other))


class Settings(NamedTuple):
    """A row's. They travel as one vector of integers, since each transfer takes time."""

    key: jax.Array
    top_k: jax.Array
    repetition_window: jax.Array
    prompt_length: jax.Array
    temperature: jax.Array
    top_p: jax.Array
    log_min_p: jax.Array
    repetition_penalty: jax.Array
    presence_penalty: jax.Array
    frequency_penalty: jax.Array

    @staticmethod
    def pack(sampling: Sampling, prompt: list[int], repeat: int, vocabulary: int) -> Ints:
        """`repeat` tells apart the samples of one prompt and one seed."""
        digest = hashlib.sha256(array.array("i", prompt)).digest()
        key = np.frombuffer(digest[:8], np.uint32) ^ np.array([repeat, sampling.seed], np.uint32)
        window = math.inf if sampling.repetition_window is None else sampling.repetition_window
        integers = _top_k(sampling, vocabulary), min(window, 2**30), len(prompt)
        floats = (
            sampling.temperature,
            sampling.top_p if sampling.top_p < 1 else math.inf,
            math.log(sampling.min_p) if sampling.min_p else -math.inf,
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
        )
        with np.errstate(over="ignore"):
            parts = key, np.array(integers, np.int32), np.array(floats, np.float32)
        return np.concatenate([part.view(np.int32) for part in parts])

    @classmethod
    def unpack(cls, words: jax.Array) -> Settings:
        key = jax.lax.bitcast_convert_type(words[:2], jnp.uint32)
        floats = jax.lax.bitcast_convert_type(words[5:], jnp.float32)
        return cls(jax.random.wrap_key_data(key, impl="threefry2x32"), *words[2:5], *floats)


def _top_k(sampling: Sampling, vocabulary: int) -> int:
    return int(sampling.top_k) if sampling.top_k < vocabulary else 0


def penalized(
    logits: jax.Array, settings: Settings, history: jax.Array, position: jax.Array
) -> jax.Array:
    """For the token after `history[position]`."""
    places = jnp.arange(len(history), dtype=jnp.int32)

    def counts(first: jax.Array) -> jax.Array:
        tokens = jnp.where((places >= first) & (places <= position), history, len(logits))
        return jnp.zeros_like(logits).at[tokens].add(1, mode="drop")

    factor = jnp.where(
        counts(position + 1 - settings.repetition_window) > 0, settings.repetition_penalty, 1
    )
    logits = jnp.where(logits > 0, logits / factor, logits * factor)
    times = counts(settings.prompt_length)
    return logits - settings.frequency_penalty * times - settings.presence_penalty * jnp.sign(times)


def noise_at(settings: Settings, position: jax.Array, vocabulary: int) -> jax.Array:
    """Gumbel noise for `draw`: for the members of a group of tokens, and then for each group."""
    key = jax.random.fold_in(settings.key, position)
    return jax.random.gumbel(key, (_GROUP + math.ceil(vocabulary / _GROUP),), jnp.float32)


def draw(logits: jax.Array, settings: Settings, noise: jax.Array, features: Features) -> jax.Array:
    """As in llama.cpp, top-k, top-p and min-p cut in that order, and the temperature comes last.

    The cuts only mask the logits. So a token has the same noise whichever `features` the other rows
    need, and a draft model and its target have the same noise too.
    """
    # XLA may fuse a product that made the logits into this difference, without its rounding. The
    # best logit would then fall behind itself.
    best = logits.max()
    behind = jnp.where(logits < best, logits - best, 0)
    kept = (behind >= settings.log_min_p) & (behind > -jnp.inf)
    if ranks := min(features.top_k, len(logits)):  # A draft model may have fewer tokens.
        kept &= (settings.top_k == 0) | _among_the_best(behind, settings, ranks)
    if features.top_p:
        kept &= (settings.top_k > 0) | (settings.top_p > 1) | _nucleus(behind, settings.top_p)
    scaled = jnp.where(behind < 0, behind / settings.temperature, 0)  # The divisor may be zero.
    token = _choose(jnp.where(kept, scaled, -jnp.inf), noise, settings.temperature > 0)
    return jnp.where(jnp.isfinite(best), token, -1)


def _among_the_best(behind: jax.Array, settings: Settings, ranks: int) -> jax.Array:
    """Marks the top k, of which ties go to the lower ids, or the nucleus of those."""
    ranked, ids = jax.lax.top_k(behind, ranks)
    last, last_id = ranked[settings.top_k - 1], ids[settings.top_k - 1]
    is_top = (behind > last) | (
        (behind == last) & (jnp.arange(len(behind), dtype=jnp.int32) <= last_id)
    )
    shares = jax.nn.softmax(ranked, where=jnp.arange(ranks, dtype=jnp.int32) < settings.top_k)
    floor = jnp.where(jnp.cumsum(shares) - shares < settings.top_p, ranked, 0).min()
    return is_top & (behind >= floor)


def _nucleus(behind: jax.Array, top_p: jax.Array) -> jax.Array:
    """Marks the likeliest token, and each one whose betters together fall short of `top_p`."""
    shares = jax.nn.softmax(behind)
    # Sorting a vocabulary is slow. Positive floats order as their bits do, so this finds the widest
    # gap to the best logit that is still inside, three bits at a time.
    gaps = jax.lax.bitcast_convert_type(jnp.abs(behind), jnp.int32)
    widest = jnp.int32(0)
    for shift in (28, 25, 22, 19, 16, 13, 10, 7, 4, 1, 0):
        trials = widest + (jnp.arange(1, 8, dtype=jnp.int32) << shift)
        better = jnp.where(gaps < trials[:, None], shares, 0).sum(axis=1)
        widest = jnp.where(better < top_p, trials, widest).max()
    return jnp.less_equal(gaps, widest)


def _choose(scores: jax.Array, noise: jax.Array, at_random: jax.Array) -> jax.Array:
    """A draw from the softmax of `scores`, whose best is 0, or else the first that is finite.

    The largest score plus Gumbel noise is such a draw, but noise for a whole vocabulary takes a
    CPU as long as a small model does. So this draws a group, and then one of its members.
    """
    groups = jnp.pad(scores, (0, -len(scores) % _GROUP), constant_values=-jnp.inf)
    groups = groups.reshape(-1, _GROUP)

    def best(scores: jax.Array, noise: jax.Array) -> jax.Array:
        return jnp.argmax(jnp.where(at_random, scores + noise, scores > -jnp.inf))

    group = best(jnp.log(jnp.exp(groups).sum(axis=1)), noise[_GROUP:])
    return (group * _GROUP + best(groups[group], noise[:_GROUP])).astype(jnp.int32)
