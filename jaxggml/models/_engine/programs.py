"""What the device runs in a step."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml.models._call import embed, finish_logits, fused_layers
from jaxggml.models._engine.batch import Batch
from jaxggml.models._engine.flat import Flat
from jaxggml.models._engine.sampler import Features, Settings, draw, penalized
from jaxggml.models._engine.states import Layers, beside
from jaxggml.models._model import Model


class Samples(NamedTuple):
    """Each begins with `[steps, R]`. The last three are None unless a row asks for them."""

    tokens: Any  # -1 where the logits are not finite.
    logprobs: Any
    best_logprobs: Any
    best_tokens: Any


def _forward(
    weights: Flat[Model], layers: Flat[Layers], history: jax.Array, batch: Batch
) -> tuple[jax.Array, Flat[Layers], jax.Array]:
    """Gives the logits `[R, V]`."""
    batch = beside(history, batch)
    model, (starts, counts, seats, real, paging) = weights.tree(), batch.layout()
    recipe, arrays = model._recipe, (model._weights, model._adapters)
    decoder, is_decoding = recipe.decoder(*arrays), batch.tokens.shape[1] == 1
    sampled = history.at[seats, paging.positions].get(mode="clip")
    tokens = jnp.where(batch.tokens < 0, sampled, batch.tokens)
    if not is_decoding:  # The penalties must see guesses too.
        history = history.at[seats, paging.positions].set(tokens, mode="drop")
    x = embed(recipe, decoder, tokens, None, real, real)
    # A lone token is real, which spares its step the masks.
    places = starts, None if tokens.size == 1 else counts, real
    only = None if is_decoding else batch.rows[None, :, 0]
    (logits, _), after = fused_layers(recipe)(
        layers.tree(), arrays, x, tokens, places, paging, only
    )
    return (
        finish_logits(recipe, decoder, logits).reshape(len(batch.rows), -1),
        Flat.of(after),
        history,
    )


def _sample(
    logits: jax.Array,
    changed: jax.Array | None,
    history: jax.Array,
    rows: jax.Array,
    features: Features,
    suppressed: tuple[int, ...],
) -> tuple[Samples, jax.Array]:
    """Draws from the `changed` logits if there are any. Log-probabilities are the model's own."""

    def one(own: jax.Array, scores: jax.Array, row: jax.Array) -> Samples:
        (_, seat, position, forced), settings = row[:4], Settings.unpack(row[4:])
        if features.penalties:
            scores = penalized(scores, settings, history.at[seat].get(mode="clip"), position)
        if suppressed:
            scores = jnp.where(np.isin(np.arange(len(scores)), suppressed), -jnp.inf, scores)
        token = jnp.where(forced < 0, draw(scores, settings, position, features), forced)
        token = jnp.where(jnp.isfinite(own).all(), token, -1)
        if features.logprobs < 0:
            return Samples(token, None, None, None)
        total, (best, ids) = jax.nn.logsumexp(own), jax.lax.top_k(own, features.logprobs)
        return Samples(token, own[token] - total, best - total, ids)

    rows = beside(history, rows)
    samples = jax.vmap(one)(logits, logits if changed is None else changed, rows)
    history = history.at[rows[:, 1], rows[:, 2] + 1].set(samples.tokens, mode="drop")
    return jax.tree.map(lambda x: x[None], samples), history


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
    """Several steps in one call. What a sequence writes past its last page is dropped."""
    suppressed = weights.tree()._recipe.suppressed

    def step(carry: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], Samples]:
        logits, layers, history = _forward(weights, *carry)
        samples, history = _sample(logits, None, history, carry[2].rows, features, suppressed)
        samples = jax.tree.map(lambda x: x[0], samples)
        return (layers, history, carry[2].after(samples.tokens)), samples

    carry = layers, history, beside(history, batch)
    (layers, history, _), samples = jax.lax.scan(step, carry, length=steps)
    return samples, layers, history
