"""The loop that feeds a decoder its prompts and then its own samples."""

import collections
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml import QType
from jaxggml.models import _checks
from jaxggml.models._cache import Cache, grow
from jaxggml.models._flat import Flat
from jaxggml.models._model import Model
from jaxggml.models._prompts import Ids, check_prompts, chunks, token_ids
from jaxggml.models._sample import Sampler

# Spare room in the cache costs only memory, and doubling a full one costs a compilation.
_HEADROOM = 2048
# The cache's size is part of a compiled program, so it is rounded up to a multiple of this.
_CACHE_STEP = 512
# Calls queued on the device beyond the one that the host waits for.
_AHEAD = 2
_SMALL_MODEL_BYTES = 2**28

_State = tuple[jax.Array, Flat[Cache]]  # The last tokens, `[B, 1]`, and the cache before them.


def stream(
    model: Model,
    prompts: Iterable[Sequence[int]],
    *,
    max_tokens: int | None = None,
    context: int | None = None,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    stop_tokens: Iterable[int] | None = None,
    seed: int = 0,
    key_type: QType | str | None = None,
    value_type: QType | str | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Iterator[list[int | None]]:
    """Continues several prompts at once. The arguments are checked before it returns.

    Args:
        model: From `load`.
        prompts: A list of token ids for each sequence. Their lengths may differ.
        max_tokens: Most new tokens for each sequence.
        context: Most tokens in a prompt and its continuation together; by default the model's.
        temperature: Divides the logits that the three cuts leave. 0 takes the likeliest token.
        top_k: Keeps this many of the likeliest tokens, or all if it is 0.
        top_p: Of those, keeps the fewest whose share of the probability reaches this.
        min_p: Drops tokens less likely than this share of the likeliest one.
        stop_tokens: Each ends its sequence, and is not yielded.
        seed: From 0 to 2**32 - 1.
        key_type: The type of the cached keys, as in `model.cache`.
        value_type: That of the values.
        progress: Called during the first step with how many of the prompts' tokens have been
            fed and how many there are, from none to all.

    Returns:
        An iterator over steps. Each is a list with every sequence's next token, or None for
        one that has ended. It stops when all have.
    """
    config = model.config
    context = config.context_length if context is None else _checks.integer("context", context, 1)
    most = context if max_tokens is None else _checks.integer("max_tokens", max_tokens, 0)
    rows = check_prompts(prompts, config.vocabulary, context)
    stop_tokens = () if stop_tokens is None else stop_tokens
    stops = set(token_ids("stop_tokens", stop_tokens, config.vocabulary).tolist())
    sampler = Sampler.create(
        len(rows), temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed
    )
    new_cache = functools.partial(
        model.cache,
        len(rows),
        key_type=config.cache_type(key_type),
        value_type=config.cache_type(value_type),
    )
    budgets = [min(most, context - len(row)) for row in rows]
    samples = _samples(model, sampler, new_cache, rows, budgets, context, most, progress)
    return _until_stopped(_run_ahead(samples), budgets, stops)


def generate(
    model: Model,
    prompts: Iterable[Sequence[int]],
    *,
    max_tokens: int | None = None,
    context: int | None = None,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    stop_tokens: Iterable[int] | None = None,
    seed: int = 0,
    key_type: QType | str | None = None,
    value_type: QType | str | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> list[list[int]]:
    """The new tokens for each prompt. The arguments are those of `stream`."""
    prompts = list(prompts)
    steps = list(
        stream(
            model,
            prompts,
            max_tokens=max_tokens,
            context=context,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            stop_tokens=stop_tokens,
            seed=seed,
            key_type=key_type,
            value_type=value_type,
            progress=progress,
        )
    )
    return [[t for step in steps if (t := step[i]) is not None] for i in range(len(prompts))]


def _samples(
    model: Model,
    sampler: Sampler,
    new_cache: Callable[[int], Cache],
    prompts: Sequence[Ids],
    budgets: Sequence[int],
    context: int,
    max_tokens: int,
    progress: Callable[[int, int], object] | None,
) -> Iterator[jax.Array]:
    """Queues one call after another, and yields its tokens `[steps, B, 1]` without waiting.

    It reads `budgets` before every call, so lowering one retires that sequence.
    """
    if not any(budgets):
        return
    pieces = chunks(prompts)
    longest, padded = max(map(len, prompts)), sum(piece.shape[1] for piece, _ in pieces)

    def room(for_tokens: int) -> int:
        needed = padded + min(for_tokens, max_tokens)
        return min(math.ceil(needed / _CACHE_STEP) * _CACHE_STEP, context)

    capacity = room(_HEADROOM)
    weights = Flat.of(model)
    tokens, cache = feed(weights, sampler, pieces, Flat.of(new_cache(capacity)), progress)

    yield tokens.copy()[None]  # The next call overwrites them.

    done, running, lengths = 1, [True] * len(prompts), None
    steps = _steps_at_once(weights)
    while any(wanted := [done < budget for budget in budgets]):
        # One sequence alone needs no lengths, which spares its steps the masks.
        if len(prompts) > 1 and (lengths is None or wanted != running):
            running, lengths = wanted, jax.device_put(np.array(wanted, np.int32))
        if capacity < min(longest + min(done + steps, max(budgets)) - 1, context):
            capacity = room(2 * capacity - padded)
            cache = Flat.of(grow(cache.tree(), capacity))
        (tokens, cache), drawn = _decode(weights, sampler, tokens, lengths, cache, steps)
        drawn.copy_to_host_async()
        yield drawn
        done += steps


def _steps_at_once(model: Flat[Model]) -> int:
    """Passing a model's buffers to a call takes the host about as long as a step takes a GPU.

    On CPU that shows only with a small model, and a large one's tokens would come in bursts.
    """
    is_large = sum(leaf.nbytes for leaf in model.leaves) > _SMALL_MODEL_BYTES
    return 1 if is_large and jax.default_backend() == "cpu" else 4


def feed(
    model: Flat[Model],
    sampler: Sampler,
    pieces: Sequence[tuple[Ids, Ids]],
    cache: Flat[Cache],
    progress: Callable[[int, int], object] | None = None,
) -> tuple[jax.Array, Flat[Cache]]:
    """Queues one or more `chunks`. Gives the tokens `[B, 1]` that follow them, and the cache."""
    ends = np.cumsum([counts.sum() for _, counts in pieces]).tolist()
    if progress:
        progress(0, ends[-1])
    queued = []
    for piece, counts in pieces:
        tokens, cache = _prefill(model, sampler, piece, counts, cache)
        queued.append(tokens)
        # Waiting only for the chunk before keeps the device busy.
        if progress and len(queued) > 1:
            queued[-2].block_until_ready()
            progress(ends[len(queued) - 2], ends[-1])
    if progress:
        tokens.block_until_ready()
        progress(ends[-1], ends[-1])
    return tokens, cache


def _step(
    model: Flat[Model],
    sampler: Sampler,
    tokens: jax.Array,
    lengths: jax.Array | None,
    cache: Flat[Cache],
) -> tuple[jax.Array, Flat[Cache]]:
    decoder = model.tree()
    logits, after = decoder(tokens, cache.tree(), lengths=lengths)
    drawn = sampler(logits, after.lengths, decoder._recipe.suppressed)
    return jnp.expand_dims(drawn, 1), Flat.of(after)


_prefill = jax.jit(_step, donate_argnames="cache")


# Donation lets each call find its buffers where the last one did, which keeps its CUDA graph valid.
@functools.partial(jax.jit, static_argnames="steps", donate_argnames=("tokens", "cache"))
def _decode(
    model: Flat[Model],
    sampler: Sampler,
    tokens: jax.Array,
    lengths: jax.Array | None,
    cache: Flat[Cache],
    steps: int,
) -> tuple[_State, jax.Array]:
    def step(state: _State, _: None) -> tuple[_State, jax.Array]:
        tokens, cache = _step(model, sampler, state[0], lengths, state[1])
        return (tokens, cache), tokens

    return jax.lax.scan(step, (tokens, cache), length=steps)


def _run_ahead(samples: Iterator[jax.Array]) -> Iterator[jax.Array]:
    queue: collections.deque[jax.Array] = collections.deque()
    for step, tokens in enumerate(samples):
        queue.append(tokens)
        # The first tokens do not wait for the next step to compile.
        if step == 0 or len(queue) > _AHEAD:
            yield queue.popleft()
    yield from queue


def _until_stopped(
    samples: Iterator[jax.Array], budgets: list[int], stops: Collection[int]
) -> Iterator[list[int | None]]:
    """Reads the samples, and cuts a sequence's budget short at its stop token."""
    steps = (tokens for drawn in samples for tokens in np.asarray(drawn)[..., 0].tolist())
    for step, tokens in enumerate(steps):
        for i, token in enumerate(tokens):
            if step < budgets[i] and token < 0:
                raise ValueError("the model's logits are not finite: its weights may be damaged")
            if token in stops:
                budgets[i] = min(budgets[i], step)
        if step >= max(budgets):
            return
        yield [t if step < budget else None for t, budget in zip(tokens, budgets, strict=True)]
