"""`Engine`: a step schedules its tokens, starts them on the device, and reads the step before."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml import QType
from jaxggml.models import _checks
from jaxggml.models._engine import programs
from jaxggml.models._engine.buckets import Limits
from jaxggml.models._engine.completion import Completion, FinishReason
from jaxggml.models._engine.intake import Intake, Prompt
from jaxggml.models._engine.memory import Memory
from jaxggml.models._engine.request import Chunk, Request
from jaxggml.models._engine.runner import Runner
from jaxggml.models._engine.sampling import Sampling
from jaxggml.models._engine.scheduler import Scheduler, Stats
from jaxggml.models._engine.speculation import Speculator, checked_draft
from jaxggml.models._engine.states import States
from jaxggml.models._model import Model

if TYPE_CHECKING:
    from jaxggml.models._text.tokenizer import Tokenizer


class _Launched(NamedTuple):
    chunks: list[Chunk]
    samples: programs.Samples


class Engine:
    """Runs many requests on a model at once. It is for one thread.

    Args:
        model: From `load`.
        tokenizer: For prompts and replies as text, for stop strings, and for the end tokens.
        cache_tokens: The size of the pool of pages. By default it grows as requests need.
        key_type: The type of the cached keys, as in `model.cache`.
        value_type: That of the values.
        draft: For speculative decoding: a smaller model with the same vocabulary, or "ngram" to
            look guesses up in the sequence itself.
        draft_tokens: The most guesses in a step; by default 3 from a model, and 7 by lookup.
        context: Most tokens in a prompt and its reply together; by default the model's.
        max_sequences: Most requests that run at once; by default 512 or 1,024, or 64 on a CPU.
    """

    _is_lasting = True

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer | None = None,
        *,
        cache_tokens: int | None = None,
        key_type: QType | str | None = None,
        value_type: QType | str | None = None,
        draft: Model | Literal["ngram"] | None = None,
        draft_tokens: int | None = None,
        context: int | None = None,
        max_sequences: int | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must be a Model, not {type(model).__name__}")
        models, guesses = checked_draft(model, draft, draft_tokens)
        models = jax.tree.map(jnp.asarray, models)  # A checkpoint may have given NumPy's arrays.
        limits = Limits.of(jax.tree.leaves(models))
        most = limits.sequences if max_sequences is None else max_sequences
        limits = limits.for_at_most(_checks.integer("max_sequences", most, 1))
        if cache_tokens is not None:
            cache_tokens = _checks.integer("cache_tokens", cache_tokens, 1)
        context = model.config.context_length if context is None else context
        context = _checks.integer("context", context, 1)
        self._steps = limits.steps if len(models) == 1 else 1
        states = States(models, limits.sequences, (key_type, value_type))
        # A call of `generate` has no pool to choose, so only the device's memory may refuse it.
        at_least = 0 if self._is_lasting else context
        self._memory = Memory(states, limits, cache_tokens, at_least, self._is_lasting, bool(draft))
        ahead = max(self._steps, 1 + guesses)
        self._scheduler = Scheduler(self._memory, states, limits, ahead, self._is_lasting)
        self._runner = Runner(models, states, limits)
        vocabulary = model.config.vocabulary
        self._speculator = (
            Speculator(self._runner, states, limits, guesses, vocabulary) if draft else None
        )
        self._intake = Intake(tokenizer, vocabulary, context, self._memory.capacity)
        self._requests: dict[int, Request] = {}  # Those that are unfinished, by their ids.
        self._ids = itertools.count()
        self._launched: collections.deque[_Launched] = collections.deque()
        self._changed: dict[int, Completion] = {}
        self._has_sampled = False

    @property
    def unfinished(self) -> int:
        """How many requests are running or waiting."""
        return len(self._requests)

    @property
    def stats(self) -> Stats:
        used = sum(pool.size - pool.available for pool in self._memory.pools.values())
        return dataclasses.replace(self._scheduler.stats, used_pages=used)

    def generate(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | Iterable[Sampling] | None = None,
        *,
        progress: Callable[[int, int], object] | None = None,
    ) -> list[Completion]:
        """A finished reply for each prompt. If any is refused, none runs.

        Args:
            prompts: Lists of token ids or, with a tokenizer, strings.
            sampling: One for each prompt, or one for all. Equal prompts that share one get
                different samples.
            progress: Called with how many replies have finished and how many there are.
        """
        return self._run(self._intake.requests(prompts, sampling), progress)

    def add(self, prompt: Prompt, sampling: Sampling | None = None) -> Completion:
        """Queues a request, and gives its reply, which `step` fills in."""
        (request,) = self._intake.requests([prompt], None if sampling is None else [sampling])
        return self._add(request)

    def cancel(self, completion: Completion) -> None:
        """Ends a request from `add`, unless it has ended already, and frees its pages."""
        if not isinstance(completion, Completion):
            raise TypeError(f"cancel takes what add has given, not {completion!r:.60}")
        if completion.finish_reason is None:
            request = self._requests.get(completion.id)
            if request is None or request.completion is not completion:
                raise ValueError("the request is not this engine's")
            self._finish(request, "cancelled")

    def step(self) -> list[Completion]:
        """Starts the next step, and gives the replies that have grown or finished since the last.

        The device runs a step ahead, so a call may give none although requests are `unfinished`.
        """
        try:
            chunks = self._scheduler.schedule()
            if chunks:
                self._launch(chunks)
            # The first tokens do not wait for the program of the next step to compile.
            # While prompts still wait, it matters more to keep the device busy.
            is_first = not (self._has_sampled or self._scheduler.waiting) and any(
                chunk.samples for chunk in chunks
            )
            self._has_sampled |= is_first
            self._receive(leave=1 if chunks and not (is_first or self._speculator) else 0)
        except BaseException:
            self._launched.clear()
            self._scheduler.restart()
            raise
        changed, self._changed = self._changed, {}
        return list(changed.values())

    def _add(self, request: Request) -> Completion:
        request.completion.id = next(self._ids)
        if not self._requests:
            self._runner.rest()
        if request.length == request.limit:
            request.finish("length")
            self._changed[request.completion.id] = request.completion
        else:
            self._requests[request.completion.id] = request
            self._runner.features |= request.features
            self._scheduler.add(request)
        return request.completion

    def _run(
        self, requests: Sequence[Request], progress: Callable[[int, int], object] | None
    ) -> list[Completion]:
        completions = [self._add(request) for request in requests]
        left = {completion.id for completion in completions}
        others: dict[int, Completion] = {}
        try:
            if progress:
                progress(0, len(completions))
            while left:
                changed = self.step()
                others |= {own.id: own for own in changed if own.id not in left}
                left -= (finished := {own.id for own in changed if own.finish_reason} & left)
                if progress and finished:
                    progress(len(completions) - len(left), len(completions))
        finally:
            self._changed |= others  # The caller's next `step` reports those from `add`.
            for completion in completions:
                self.cancel(completion)
                self._changed.pop(completion.id, None)
        return completions

    def _finish(self, request: Request, reason: FinishReason) -> None:
        request.finish(reason)
        self._scheduler.remove(request)
        self._changed[request.completion.id] = self._requests.pop(request.completion.id).completion

    def _launch(self, chunks: list[Chunk]) -> None:
        runner, decoding = self._runner, [chunk.is_decoding for chunk in chunks]
        if self._speculator:
            chunks = self._speculator.with_guesses(chunks)
        is_plain = all(decoding) and all(chunk.samples == 1 for chunk in chunks)
        batch = (
            runner.decoding_batch(chunks)
            if is_plain
            else runner.ragged_batch(chunks, self.unfinished, has_prompts=not all(decoding))
        )
        has_functions = any(c.samples and c.request.sampling.logits_function for c in chunks)
        steps = self._steps if is_plain and not has_functions else 1
        for chunk in chunks:
            request = chunk.request
            count = min(chunk.samples * steps, request.limit - request.length)
            request.pending += count
            request.fed += count - 1 if steps > 1 else 0
        if steps > 1:
            samples = runner.decode(batch, steps)
        else:
            logits = runner.forward(batch)
            changes = self._changes(chunks, logits) if has_functions else {}
            samples = runner.sample(batch, logits, changes)
        self._launched.append(_Launched(chunks, samples))

    def _changes(self, chunks: list[Chunk], logits: jax.Array) -> dict[int, np.ndarray]:
        """What the requests' own functions make of their rows. Those need the replies so far."""
        self._receive(leave=0)
        changes = {}
        for chunk, row in _with_first_rows(chunks):
            request = chunk.request
            has_function = chunk.samples and request.sampling.logits_function
            if has_function and not request.completion.finish_reason:
                try:
                    changes[row] = request.changed_logits(np.array(programs.get_row(logits, row)))
                except Exception as error:
                    request.completion.error = f"logits_function: {type(error).__name__}: {error}"
                    self._finish(request, "error")
        return changes

    def _receive(self, leave: int) -> None:
        while len(self._launched) > leave:
            chunks, samples = self._launched.popleft()
            by_row = [np.asarray(x).swapaxes(0, 1) for x in samples if x is not None]
            for chunk, row in _with_first_rows(chunks):
                if chunk.samples and not chunk.request.completion.finish_reason:
                    tokens, *scores = (x[row : row + chunk.samples] for x in by_row)
                    self._take(chunk, tokens.ravel().tolist(), scores)

    def _take(self, chunk: Chunk, tokens: list[int], scores: list[np.ndarray]) -> None:
        request, guesses = chunk.request, chunk.proposals
        request.pending -= min(len(tokens), request.limit - len(request.tokens))
        if guesses and self._speculator:
            accepted = [*map(int.__eq__, guesses, tokens), False].index(False)
            self._scheduler.stats.proposed_tokens += len(guesses)
            self._scheduler.stats.accepted_tokens += accepted
            if accepted < len(guesses):
                self._speculator.reject(chunk, accepted)
            tokens = tokens[: accepted + 1]
        self._changed[request.completion.id] = request.completion
        if reason := request.extend(tokens, *scores):
            self._finish(request, reason)


class OneCall(Engine):
    """For requests that are all known at the start. It keeps no memory for later ones."""

    _is_lasting = False


def _with_first_rows(chunks: list[Chunk]) -> Iterable[tuple[Chunk, int]]:
    """Each chunk, and where its samples begin among the step's rows of logits."""
    rows = itertools.accumulate((chunk.samples for chunk in chunks), initial=0)
    return zip(chunks, rows, strict=False)
