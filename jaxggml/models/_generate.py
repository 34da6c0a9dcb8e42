"""`stream`, `generate` and `score`: one call, on an engine of its own."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxggml import QType
from jaxggml.models._engine.buckets import power_of_two
from jaxggml.models._engine.engine import OneCall
from jaxggml.models._engine.request import Request
from jaxggml.models._engine.sampling import Sampling
from jaxggml.models._model import Model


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
    if not (prompts := list(prompts)):
        raise ValueError("there are no prompts")
    sampling = Sampling(max_tokens, temperature, top_k, top_p, min_p, seed, stop_tokens)
    engine = _engine(model, len(prompts), context, key_type, value_type)
    requests = engine._intake.requests(prompts, sampling)
    for request in requests:
        engine._add(request)
    return _steps(engine, requests, progress)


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


def score(
    model: Model,
    prefixes: Iterable[Sequence[int]],
    continuations: Iterable[Sequence[int]],
    *,
    context: int | None = None,
    key_type: QType | str | None = None,
    value_type: QType | str | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> list[list[float]]:
    """For each pair, the log-probability of each token of the continuation.

    Args:
        model: From `load`.
        prefixes: Lists of token ids, each with at least one. What they share is computed once.
        continuations: As many lists.
        context: Most tokens in a pair; by default the model's.
        key_type: The type of the cached keys, as in `model.cache`.
        value_type: That of the values.
        progress: Called with how many pairs are done and how many there are.
    """
    prefixes = list(prefixes)
    engine = _engine(model, len(prefixes), context, key_type, value_type)
    completions = engine._run(engine._intake.scores(prefixes, list(continuations)), progress)
    if errors := [completion.error for completion in completions if completion.error]:
        raise ValueError(errors[0])
    return [completion.logprobs or [] for completion in completions]


def _engine(
    model: Model,
    count: int,
    context: int | None,
    key_type: QType | str | None,
    value_type: QType | str | None,
) -> OneCall:
    return OneCall(
        model,
        key_type=key_type,
        value_type=value_type,
        context=context,
        max_sequences=power_of_two(count),
    )


def _steps(
    engine: OneCall, requests: list[Request], progress: Callable[[int, int], object] | None
) -> Iterator[list[int | None]]:
    """Requests start at different times, so the early ones' tokens wait here for the others'."""
    replies = [request.completion for request in requests]
    total, reported = sum(request.prompt_length for request in requests), 0
    if progress and engine.unfinished:
        progress(0, total)
    for step in itertools.count():
        while not all(len(own.tokens) > step or own.finish_reason for own in replies):
            engine.step()
            if progress and step == 0 and (done := sum(map(_prompt_done, requests))) > reported:
                progress(reported := done, total)
        if errors := [own.error for own in replies if own.error and len(own.tokens) == step]:
            raise ValueError(errors[0])
        if all(len(own.tokens) <= step for own in replies):
            return
        yield [own.tokens[step] if len(own.tokens) > step else None for own in replies]


def _prompt_done(request: Request) -> int:
    """A prompt's last token counts only once its sample has come."""
    if request.completion.tokens or request.completion.finish_reason:
        return request.prompt_length
    return min(request.fed, request.prompt_length - 1)
