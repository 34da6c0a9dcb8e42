"""Gives the device a step's work, without waiting for it."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from jaxggml.models._engine import programs
from jaxggml.models._engine.batch import Batch
from jaxggml.models._engine.buckets import Buckets, Limits, Shape, power_of_two
from jaxggml.models._engine.flat import Flat
from jaxggml.models._engine.programs import Samples
from jaxggml.models._engine.request import Chunk
from jaxggml.models._engine.sampler import Features
from jaxggml.models._engine.states import States, set_row
from jaxggml.models._model import Model

TARGET, DRAFT = 0, 1


class Runner:
    """Its `features` are those of every request since the engine was last idle.

    They never shrink meanwhile, so a mix of requests does not compile each combination.
    """

    def __init__(self, models: Sequence[Model], states: States, limits: Limits) -> None:
        self._weights = [Flat.of(model) for model in models]
        self._suppressed = models[TARGET]._recipe.suppressed
        self._states, self._limits = states, limits
        self.rest()

    def rest(self) -> None:
        """Lets the next requests run as they would in a new engine."""
        self.features, self._buckets = Features(), Buckets()
        self._states.width = 0

    def decoding_batch(self, chunks: Sequence[Chunk]) -> Batch:
        count = power_of_two(len(chunks))
        return self._pack(chunks, Shape(0, count, count))

    def ragged_batch(self, chunks: Sequence[Chunk], requests: int, has_prompts: bool) -> Batch:
        """It has room for all the `requests` that there are, so that its shape will not change."""
        fewest = self._limits.fewest_tokens if has_prompts else 2
        tokens = power_of_two(max(sum(len(chunk.tokens) for chunk in chunks), fewest))
        sequences = min(power_of_two(min(requests, self._limits.sequences)), tokens)
        sequences = sequences if self._states.takes_ragged else 1
        rows = power_of_two(max(sum(chunk.samples for chunk in chunks), sequences))
        return self._pack(chunks, Shape(tokens, sequences, rows))

    def forward(self, batch: Batch) -> jax.Array:
        """The target's logits. A draft model takes the same tokens, to keep up with it."""
        states = self._states
        for model in reversed(range(len(self._weights))):
            logits, states.layers[model], states.history = programs.forward(
                self._weights[model], states.layers[model], states.history, batch
            )
        result: jax.Array = logits
        return result

    def sample(self, batch: Batch, logits: jax.Array, changes: dict[int, np.ndarray]) -> Samples:
        """`changes` has other logits for some of the rows."""
        changed = logits.copy() if changes else None
        for row, own in changes.items():
            changed = set_row(changed, row, own)
        samples, self._states.history = programs.sample(
            logits, changed, self._states.history, batch.rows, self.features, self._suppressed
        )
        return _on_their_way(samples)

    def decode(self, batch: Batch, steps: int, model: int = TARGET) -> Samples:
        states = self._states
        features = self.features._replace(logprobs=-1) if model == DRAFT else self.features
        samples, states.layers[model], states.history = programs.decode(
            self._weights[model], states.layers[model], states.history, batch, features, steps
        )
        return _on_their_way(samples)

    def _pack(self, chunks: Sequence[Chunk], needed: Shape) -> Batch:
        return Batch.pack(chunks, self._buckets.choose(needed), self._states.width)


def _on_their_way(samples: Samples) -> Samples:
    for array in jax.tree.leaves(samples):
        array.copy_to_host_async()
    return samples
