"""Speculative decoding: a step feeds guesses after a sequence's last token, and samples after each.

A sample depends only on its logits, its seed and its position. So the guesses stand as far as they
equal the samples before them, and the reply is the one that plain decoding gives. A draft model
draws with the same noise as its target, which makes them agree about as often as they can.
"""

from __future__ import annotations

import weakref

import numpy as np

from jaxggml.models import _checks
from jaxggml.models._engine.buckets import Limits
from jaxggml.models._engine.lookup import Lookup
from jaxggml.models._engine.request import Chunk, Request
from jaxggml.models._engine.runner import DRAFT, Runner
from jaxggml.models._engine.states import States
from jaxggml.models._model import Model

_MOST_GUESSES = 63
_MOST_PADDING = 1024  # Models of one family round their vocabulary up by different amounts.


def checked_draft(model: Model, draft: object, guesses: int | None) -> tuple[list[Model], int]:
    """The models to run, and the most guesses. By default those and one token fill a bucket."""
    if guesses is not None:
        guesses = _checks.integer("draft_tokens", guesses, 1, _MOST_GUESSES)
    if draft is None:
        if guesses:
            raise ValueError("draft_tokens needs a draft")
        return [model], 0
    if not isinstance(draft, Model):
        if draft != "ngram":
            raise ValueError(f"draft must be a Model, 'ngram' or None, not {draft!r:.60}")
        return [model], guesses or 7
    ours, theirs = model.config.vocabulary, draft.config.vocabulary
    if abs(ours - theirs) > _MOST_PADDING:
        raise ValueError(f"the draft has a vocabulary of {theirs} tokens, and the model of {ours}")
    if len({own._recipe.parallel and own._recipe.parallel.mesh for own in (model, draft)}) > 1:
        raise ValueError("the draft and the model must be loaded onto the same mesh")
    return [model, draft], guesses or 3


class Speculator:
    """The host must have read all earlier samples."""

    def __init__(
        self, runner: Runner, states: States, limits: Limits, guesses: int, vocabulary: int
    ) -> None:
        self._runner, self._states, self._limits = runner, states, limits
        self._guesses, self._vocabulary = guesses, vocabulary
        self._lookups: weakref.WeakKeyDictionary[Request, Lookup] = weakref.WeakKeyDictionary()

    def with_guesses(self, chunks: list[Chunk]) -> list[Chunk]:
        """They take the room that the step has left."""
        room = min(
            self._limits.shared_tokens - sum(len(chunk.tokens) for chunk in chunks),
            self._limits.rows - sum(chunk.samples for chunk in chunks),
        )
        willing = [c for c in chunks if c.is_decoding and not c.request.sampling.logits_function]
        if (
            not willing
            or room < len(willing)
            or (len(chunks) > 1 and not self._states.takes_ragged)
        ):
            return chunks
        most, longer = min(self._guesses, room // len(willing)), {}
        has_draft = len(self._states.layers) > DRAFT
        guesses = (
            self._drafted(willing) if has_draft else [self._looked_up(c.request) for c in willing]
        )
        for chunk, own in zip(willing, guesses, strict=True):
            request = chunk.request
            if own := own[: min(most, request.limit - request.length - 1)]:
                if request.slots and not has_draft:
                    self._states.copy_slot(*request.slots)
                request.fed += len(own)
                longer[request] = chunk._replace(tokens=chunk.tokens + own, samples=1 + len(own))
        return [longer.get(chunk.request, chunk) for chunk in chunks]

    def reject(self, chunk: Chunk, accepted: int) -> None:
        """Takes back the rest. A recurrent state returns to its backup, and catches up later."""
        request = chunk.request
        request.fed = chunk.start if request.slots else chunk.start + 1 + accepted
        request.slots.reverse()

    def _looked_up(self, request: Request) -> list[int]:
        return self._lookups.setdefault(request, Lookup()).propose(request.tokens, self._guesses)

    def _drafted(self, chunks: list[Chunk]) -> list[list[int]]:
        recurrent = [chunk.request.slots for chunk in chunks if chunk.request.slots]
        for state, backup in recurrent:
            self._states.copy_slot(state, backup)
        samples = self._runner.decode(self._runner.decoding_batch(chunks), self._guesses, DRAFT)
        for state, backup in recurrent:  # The step will feed the draft model again.
            self._states.copy_slot(backup, state)
        # The vocabularies may differ in their padding, and any token will do for a guess.
        tokens = np.asarray(samples.tokens).T[: len(chunks)].clip(0, self._vocabulary - 1)
        return list(tokens.tolist())
