"""The cross-entropy of each token, from a bounded number of logits at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxggml._core import derivatives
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

    def of_chunk(x: jax.Array, ids: jax.Array) -> jax.Array:
        one_row = jnp.zeros(1, jnp.int32), None, jnp.ones((1, size), bool)
        step = Step(*one_row, recipe.sizes.precision, recipe.dtype, {}, {})
        logits = finish_logits(recipe, decoder, decoder.output(x[None], step))[0]
        # Unlike a gather's, the gradient of this needs no array of zeros to scatter into.
        is_target = ids[:, None] == jnp.arange(vocabulary, dtype=jnp.int32)[None]
        return jax.nn.logsumexp(logits, -1) - jnp.where(is_target, logits, 0).sum(-1)

    def cut(x: jax.Array) -> jax.Array:
        padding = [(0, chunks * size - targets.size)] + [(0, 0)] * (x.ndim - 2)
        return jnp.pad(jax.lax.collapse(x, 0, 2), padding).reshape(chunks, size, *x.shape[2:])

    def chunk(weights: Any, x: jax.Array, ids: jax.Array) -> Any:
        return jax.core.eval_jaxpr(traced.jaxpr, weights, x, ids)[0]

    # Tracing finds the arrays that the output layer reads, which a custom rule must be given.
    hidden, ids = cut(hidden), cut(targets)
    traced = jax.make_jaxpr(of_chunk)(hidden[0], ids[0])
    losses = _by_chunks(chunk, list(traced.consts), hidden, ids)
    losses = losses.ravel()[: targets.size].reshape(batch, count)
    losses = jnp.where(targets < 0, 0, jnp.where(targets < vocabulary, losses, jnp.nan))
    if lengths is None:
        return losses
    losses = jnp.where(jnp.arange(count, dtype=jnp.int32)[None] < lengths[:, None], losses, 0)
    return jnp.where((lengths == lengths.clip(0, count))[:, None], losses, jnp.nan)


def _mapped(chunk: Callable[..., Any], weights: Any, hidden: jax.Array, ids: jax.Array) -> Any:
    # The checkpoint makes a backward pass compute a chunk's logits again, and so keep none.
    one = jax.checkpoint(lambda own: chunk(weights, *own), prevent_cse=False)
    return jax.lax.map(one, (hidden, ids))


def _mapped_jvp(chunk: Callable[..., Any], operands: Any, tangents: Any) -> tuple[Any, Any]:
    """Unless the weights move, each chunk gives its gradients while it still has its logits.

    A token's loss depends on no other's hidden state, so the backward pass only weighs those.
    """
    leaves, tree = derivatives.flatten(tangents)
    moved = tree.unflatten(derivatives.from_jax(leaves))
    if jax.tree.leaves(moved[0]):
        return derivatives.push(functools.partial(_mapped, chunk), operands, moved)

    def with_slopes(weights: Any, x: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        losses, pull = jax.vjp(lambda x: chunk(weights, x, ids), x)
        return losses, pull(jnp.ones_like(losses))[0]

    losses, slopes = _mapped(with_slopes, *operands)
    return losses, (slopes.astype(jnp.float32) * moved[1].astype(jnp.float32)).sum(-1)


_by_chunks = jax.custom_jvp(_mapped, nondiff_argnums=(0,))
_by_chunks.defjvp(_mapped_jvp, symbolic_zeros=True)
