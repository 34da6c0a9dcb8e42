"""The loop that feeds a decoder its prompt and then its own samples."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml.models._llama import Llama, grow

# Tokens fed in at once share a pass over the weights, but their activations take memory.
_MAX_CHUNK = 1024
# Spare room in the cache costs only memory, and doubling a full one costs a compilation.
_HEADROOM = 2048
# Sampling leaves out tokens less likely than this share of the likeliest one.
_MIN_P = 0.05


def generate(
    model: Llama,
    prompt: Sequence[int],
    *,
    context: int,
    stop_ids: Collection[int] = (),
    temperature: float = 0.0,
    seed: int = 0,
    key_type: str | None = None,
    value_type: str | None = None,
) -> Iterator[int]:
    """Yields tokens until one of `stop_ids` comes, or they and the prompt number `context`."""
    if not prompt:
        raise ValueError("the prompt is empty")
    if len(prompt) >= context:
        raise ValueError(
            f"a prompt of {len(prompt)} tokens leaves no room in a context of {context} tokens"
        )
    # Equal chunks share one compiled program.
    chunks = math.ceil(len(prompt) / _MAX_CHUNK)
    chunk = math.ceil(len(prompt) / chunks)
    padded = np.pad(np.asarray(prompt, np.int32), (0, chunks * chunk - len(prompt)))
    capacity = min(len(prompt) + _HEADROOM, context)
    cache = model.cache(capacity, key_type, value_type)
    for start in range(0, len(prompt), chunk):
        length = min(chunk, len(prompt) - start)
        logits, cache = _forward(model, padded[start : start + chunk], cache, start, length)

    key = jax.random.key(seed)
    for position in range(len(prompt), context):
        token = int(_sample(logits, key, position, temperature))
        if token < 0:
            raise ValueError("the model's logits are not finite: its weights may be damaged")
        if token in stop_ids:
            return
        yield token
        if position == capacity:
            capacity = min(2 * capacity, context)
            cache = grow(cache, capacity)
        logits, cache = _forward(model, np.array([token], np.int32), cache, position, 1)


_forward = jax.jit(Llama.__call__, donate_argnames="cache")


@functools.partial(jax.jit, static_argnames="temperature")
def _sample(logits: jax.Array, key: jax.Array, position: int, temperature: float) -> jax.Array:
    """One token id, or -1 if the logits are not all finite."""
    if temperature == 0:
        token = jnp.argmax(logits)
    else:
        behind = logits - logits.max()
        scaled = jnp.where(behind < 0, behind / temperature, 0)  # A tiny divisor rounds to zero.
        likely = jnp.where(behind >= math.log(_MIN_P), scaled, -jnp.inf)
        token = jax.random.categorical(jax.random.fold_in(key, position), likely)
    return jnp.where(jnp.isfinite(logits).all(), token, -1)
