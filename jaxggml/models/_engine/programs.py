"""What the device runs in a step."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml.models._call import embed, finish_logits, fused_layers
from jaxggml.models._engine.batch import Batch, Layout
from jaxggml.models._engine.flat import Flat
from jaxggml.models._engine.sampler import Features, Settings, draw, noise_at, penalized
from jaxggml.models._engine.states import Layers, beside
from jaxggml.models._model import Model


class Samples(NamedTuple):
    """Each begins with `[steps, R]`. The last three are None unless a row asks for them."""

    tokens: Any  # -1 where the logits are not finite.
    logprobs: Any
    best_logprobs: Any
    best_tokens: Any


def _fed_tokens(history: jax.Array, batch: Batch, layout: Layout) -> jax.Array:
    """The host does not know the latest samples yet, and leaves those to the history."""
    sampled = history.at[layout.seats, layout.paging.positions].get(mode="clip")
    return jnp.where(batch.tokens < 0, sampled, batch.tokens)


def _logits(
    model: Model, layers: Flat[Layers], tokens: jax.Array, layout: Layout, only: jax.Array | None
) -> tuple[jax.Array, Flat[Layers]]:
    """`[R, V]`: of each sequence's one token, or of the tokens `only[1, R]`."""
    recipe, arrays = model._recipe, (model._weights, model._adapters)
    decoder = recipe.decoder(*arrays)
    x = embed(recipe, decoder, tokens, None, layout.real, layout.real)
    # A lone token is real, which spares its step the masks.
    places = layout.starts, None if tokens.size == 1 else layout.counts, layout.real
    (logits, _), after = fused_layers(recipe)(
        layers.tree(), arrays, x, tokens, places, layout.paging, only
    )
    return jax.lax.collapse(finish_logits(recipe, decoder, logits), 0, 2), Flat.of(after)


def _forward(
    weights: Flat[Model], layers: Flat[Layers], history: jax.Array, batch: Batch
) -> tuple[jax.Array, Flat[Layers], jax.Array]:
    batch = beside(history, batch)
    layout, only = batch.layout(), None
    tokens = _fed_tokens(history, batch, layout)
    if tokens.shape[1] > 1:
        only = batch.rows[None, :, 0]
        # The penalties must see guesses too.
        history = history.at[layout.seats, layout.paging.positions].set(tokens, mode="drop")
    return *_logits(weights.tree(), layers, tokens, layout, only), history


def _noise(rows: jax.Array, step: jax.Array | int, vocabulary: int) -> jax.Array:
    return jax.vmap(lambda row: noise_at(Settings.unpack(row[4:]), row[2] + step, vocabulary))(rows)


def _draw_rows(
    logits: jax.Array,
    changed: jax.Array,
    history: jax.Array,
    rows: jax.Array,
    step: jax.Array | int,
    noise: jax.Array,
    features: Features,
    suppressed: tuple[int, ...],
) -> Samples:
    """Draws from the `changed` logits. Log-probabilities are the model's own."""

    def one(own: jax.Array, scores: jax.Array, row: jax.Array, noise: jax.Array) -> Samples:
        (_, seat, position, forced), settings = row[:4], Settings.unpack(row[4:])
        if features.penalties:
            scores = penalized(scores, settings, history.at[seat].get(mode="clip"), position + step)
        if suppressed:
            scores = jnp.where(np.isin(np.arange(len(scores)), suppressed), -jnp.inf, scores)
        # The search for the best score then finds broken logits too, without another pass.
        scores = jnp.where(jnp.isfinite(own), scores, jnp.inf)
        token = jnp.where(forced < 0, draw(scores, settings, noise, features), forced)
        token = jnp.where(scores.max() < jnp.inf, token, -1)
        if features.logprobs < 0:
            return Samples(token, None, None, None)
        total, (best, ids) = jax.nn.logsumexp(own), jax.lax.top_k(own, features.logprobs)
        return Samples(token, own[token] - total, best - total, ids)

    return jax.vmap(one)(logits, changed, rows, noise)


def _record(
    history: jax.Array, rows: jax.Array, steps: jax.Array | int, tokens: jax.Array
) -> jax.Array:
    return history.at[rows[:, 1], rows[:, 2] + 1 + steps].set(tokens, mode="drop")


def _sample(
    logits: jax.Array,
    changed: jax.Array | None,
    history: jax.Array,
    rows: jax.Array,
    features: Features,
    suppressed: tuple[int, ...],
) -> tuple[Samples, jax.Array]:
    rows, changed = beside(history, rows), logits if changed is None else changed
    noise = _noise(rows, 0, logits.shape[1])
    samples = _draw_rows(logits, changed, history, rows, 0, noise, features, suppressed)
    return jax.tree.map(lambda x: x[None], samples), _record(history, rows, 0, samples.tokens)


_jit_forward = functools.partial(jax.jit, _forward, donate_argnames=("layers", "history"))
_short_step = _jit_forward()
# XLA records a CUDA graph again whenever a buffer has moved, and the GPU waits for all of that. The
# kernels of a long step outlast their launches, so they do better outside the graph.
_long_step = _jit_forward(compiler_options={"xla_gpu_enable_command_buffer": "FUSION"})
_LONG_STEP_TOKENS = 512


def forward(
    weights: Flat[Model], layers: Flat[Layers], history: jax.Array, batch: Batch
) -> tuple[jax.Array, Flat[Layers], jax.Array]:
    step = _long_step if batch.tokens.size >= _LONG_STEP_TOKENS else _short_step
    logits, layers, history = step(weights, layers, history, batch)
    return logits, layers, history


# It is apart from `forward`, so that a new kind of sampling does not compile the model again.
sample = jax.jit(_sample, static_argnames=("features", "suppressed"), donate_argnames="history")
get_row = jax.jit(functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False))


@functools.partial(
    jax.jit, static_argnames=("features", "steps"), donate_argnames=("layers", "history")
)
def decode(
    weights: Flat[Model],
    layers: Flat[Layers],
    history: jax.Array,
    batch: Batch,
    features: Features,
    steps: int,
) -> tuple[Samples, Flat[Layers], jax.Array]:
    """Several steps in one call. What a sequence writes past its last page is dropped.

    Each of XLA's kernels takes a microsecond, so all that can be is done outside the loop.
    """
    model, batch = weights.tree(), beside(history, batch)
    layout, rows, recipe = batch.layout(), batch.rows, model._recipe
    numbers = jnp.arange(steps, dtype=jnp.int32)
    noise = jax.vmap(lambda step: _noise(rows, step, recipe.sizes.vocabulary))(numbers)

    def step(carry: tuple[Any, ...], own: tuple[jax.Array, jax.Array]) -> tuple[Any, Samples]:
        (layers, history, tokens), (number, noise) = carry, own
        logits, layers = _logits(model, layers, tokens, layout.after(number), None)
        samples = _draw_rows(
            logits, logits, history, rows, number, noise, features, recipe.suppressed
        )
        if features.penalties:
            history = _record(history, rows, number, samples.tokens)
        return (layers, history, samples.tokens[:, None]), samples

    carry = layers, history, _fed_tokens(history, batch, layout)
    (layers, history, _), samples = jax.lax.scan(step, carry, (numbers, noise))
    return samples, layers, _record(history, rows, numbers[:, None], samples.tokens)
