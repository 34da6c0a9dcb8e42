"""The cross-entropy of each token, from a bounded number of logits at a time."""

import functools

import jax
import jax.numpy as jnp

from jaxggml._core.symbolic import ceil_div
from jaxggml.models._call import Arrays, Wanted, call, finish_logits
from jaxggml.models._recipe import Recipe
from jaxggml.models.layers import Step

# Each chunk reads the whole output matrix, so chunks are as large as these two bounds allow.
_CHUNK_LOGITS = 1 << 26
_CHUNK_TOKENS = 512


@functools.partial(jax.jit, static_argnums=(0, 5), inline=True)
def cross_entropy(
    recipe: Recipe,
    arrays: Arrays,
    tokens: jax.Array,
    targets: jax.Array,
    lengths: jax.Array | None,
    remat: bool,
) -> jax.Array:
    if targets.shape != tokens.shape:
        raise ValueError(f"targets must have the tokens' shape {tokens.shape}, got {targets.shape}")
    wanted = Wanted(all_tokens=True, remat=remat, logits=False)
    hidden, _, _ = call(recipe, arrays, tokens, None, None, lengths, wanted)
    (batch, count), vocabulary = tokens.shape, recipe.sizes.vocabulary
    chunks = ceil_div(targets.size, max(1, min(_CHUNK_TOKENS, _CHUNK_LOGITS // vocabulary)))
    size, decoder = ceil_div(targets.size, chunks), recipe.decoder(*arrays)
    one_row = jnp.zeros(1, jnp.int32), None, jnp.ones((1, size), bool)
    step = Step(*one_row, recipe.sizes.precision, recipe.dtype, {}, {})

    # The checkpoint makes the backward pass compute a chunk's logits again, and so keep none.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def of_chunk(chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, ids = chunk
        logits = finish_logits(recipe, decoder, decoder.output(x[None], step))[0]
        # Unlike a gather's, the gradient of this needs no array of zeros to scatter into.
        is_target = ids[:, None] == jnp.arange(vocabulary, dtype=jnp.int32)[None]
        return jax.nn.logsumexp(logits, -1) - jnp.where(is_target, logits, 0).sum(-1)

    def cut(x: jax.Array) -> jax.Array:
        padding = [(0, chunks * size - targets.size)] + [(0, 0)] * (x.ndim - 2)
        return jnp.pad(jax.lax.collapse(x, 0, 2), padding).reshape(chunks, size, *x.shape[2:])

    losses = jax.lax.map(of_chunk, (cut(hidden), cut(targets)))
    losses = losses.ravel()[: targets.size].reshape(batch, count)
    losses = jnp.where(targets < 0, 0, jnp.where(targets < vocabulary, losses, jnp.nan))
    if lengths is None:
        return losses
    losses = jnp.where(jnp.arange(count, dtype=jnp.int32)[None] < lengths[:, None], losses, 0)
    return jnp.where((lengths == lengths.clip(0, count))[:, None], losses, jnp.nan)
