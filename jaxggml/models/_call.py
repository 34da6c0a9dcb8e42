"""One call of a model: from tokens to embeddings, through the fused layers, to logits."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxggml import QType, QuantizedArray, fuse, get_rows
from jaxggml.models._cache import Cache, empty
from jaxggml.models._forward import Captured, run_layers
from jaxggml.models._gradients import with_wide_gradients
from jaxggml.models._recipe import Recipe
from jaxggml.models.layers import CacheRequest, Decoder, Step
from jaxggml.models.layers._step import Paging

Arrays = tuple[Any, Any]  # A model's weights and adapters.


class Wanted(NamedTuple):
    all_tokens: bool = False  # Otherwise only each row's last real token has a result.
    capture: tuple[str, ...] = ()
    remat: bool = False
    logits: bool = True  # Otherwise the result is what the output matrix would read.


@functools.partial(jax.jit, static_argnums=(0, 6), inline=True)
def call(
    recipe: Recipe,
    arrays: Arrays,
    tokens: jax.Array | None,
    embeddings: jax.Array | None,
    given: Cache | None,
    lengths: jax.Array | None,
    wanted: Wanted,
) -> tuple[jax.Array, Cache | None, Captured]:
    decoder = recipe.decoder(*arrays)
    batch, count = _check_shapes(recipe, tokens, embeddings, given, lengths)
    if given is None:
        # Float16 would lose small gradients.
        qtype = QType.BF16 if recipe.dtype == "bfloat16" else QType.F32
        cache = empty(decoder, CacheRequest(batch, count, qtype, qtype, True, recipe.parallel))
    else:
        _check_cache(decoder, cache := given)
    starts, steps = cache.lengths, jnp.arange(count, dtype=jnp.int32)[None]
    real = jnp.ones((batch, count), bool) if lengths is None else steps < lengths[:, None]

    sound = steps < jnp.where(starts < 0, 0, cache.capacity - starts)[:, None]
    x = embed(recipe, decoder, tokens, embeddings, real, sound)
    counts, last, has_logits = real.sum(axis=1, dtype=jnp.int32), None, real
    if not wanted.all_tokens and count > 1:
        last, has_logits = jnp.maximum(counts - 1, 0)[:, None], counts[:, None] > 0
    forward = with_wide_gradients(fused_layers(recipe, wanted.capture, wanted.remat, wanted.logits))
    (logits, captured), layers = forward(
        cache.layers, arrays, x, tokens, (starts, lengths, real), None, last
    )
    if wanted.logits:
        logits = finish_logits(recipe, decoder, logits)
    if lengths is not None:
        logits = jnp.where(has_logits[..., None], logits, 0)
        logits = jnp.where((lengths == counts)[:, None, None], logits, jnp.nan)
    # A negative length must not count its way up into the cache, past positions never written.
    ends = jnp.where(starts < 0, starts, starts + counts)
    after = None if given is None else Cache(layers, ends)
    return logits if wanted.all_tokens else logits[:, 0], after, captured


def embed(
    recipe: Recipe,
    decoder: Decoder,
    tokens: jax.Array | None,
    embeddings: jax.Array | None,
    real: jax.Array,
    sound: jax.Array,
) -> jax.Array:
    """A real token gets NaN if it is not `sound`, or is outside the vocabulary."""
    if tokens is not None:
        sound &= (tokens >= 0) & (tokens < recipe.sizes.vocabulary)
        embeddings = get_rows(decoder.embeddings, tokens) if embeddings is None else embeddings
    x = jnp.where((real & ~sound)[..., None], jnp.nan, jnp.asarray(embeddings, jnp.float32))
    return x * decoder.embedding_scale


def finish_logits(recipe: Recipe, decoder: Decoder, logits: jax.Array) -> jax.Array:
    if recipe.parallel:  # Each device has computed its part of the vocabulary.
        logits = jax.reshard(logits, recipe.parallel.replicated)
    logits /= decoder.logit_divisor
    cap = decoder.logit_softcap
    return cap * jnp.tanh(logits / cap) if cap else logits


def fused_layers(
    recipe: Recipe, capture: tuple[str, ...] = (), remat: bool = False, logits: bool = True
) -> Callable[..., Any]:
    @fuse
    def forward(
        states: tuple[Any, ...],
        arrays: Arrays,
        x: jax.Array,
        tokens: jax.Array | None,
        places: tuple[jax.Array, jax.Array | None, jax.Array],
        paging: Paging | None,
        only: jax.Array | None,
    ) -> tuple[Any, tuple[Any, ...]]:
        """From embeddings to logits: those of every token, or of the tokens `only[B, R]`."""
        decoder = recipe.decoder(*arrays)
        step = Step(*places, recipe.sizes.precision, recipe.dtype, {}, dict.fromkeys(capture))
        step = step._replace(paging=paging)
        x, states, captured = run_layers(decoder, x, states, step, tokens, recipe.router, remat)
        if only is not None:
            x = jnp.take_along_axis(x, only[..., None], axis=1)
        x = decoder.norm(x, step.dtype)
        return (decoder.output(x, step) if logits else x, captured), states

    return forward


def _check_shapes(
    recipe: Recipe,
    tokens: jax.Array | None,
    embeddings: jax.Array | None,
    cache: Cache | None,
    lengths: jax.Array | None,
) -> tuple[int, int]:
    """Gives B and T."""
    if not isinstance(cache, Cache | None):
        raise TypeError(f"cache must be a Cache or None, not {type(cache).__name__}")
    if tokens is not None:
        name, shape = "tokens must be [B, T]", tokens.shape
    elif embeddings is not None:
        name, shape = "embeddings must begin with [B, T]", embeddings.shape[:-1]
    else:
        raise ValueError("the model needs tokens, embeddings or both")
    if len(shape) != 2 or 0 in shape or (cache and shape[0] != cache.lengths.shape[0]):
        own = f"the cache's B of {cache.lengths.shape[0]} and " if cache else ""
        raise ValueError(f"{name}, with {own}a T of at least 1, got {shape}")
    batch, count = shape
    if embeddings is not None and embeddings.shape != (wanted := (*shape, recipe.sizes.width)):
        raise ValueError(f"embeddings must be {list(wanted)}, got {embeddings.shape}")
    if lengths is not None and lengths.shape != (batch,):
        raise ValueError(f"lengths must be [{batch}], got {lengths.shape}")
    if cache and lengths is None and count > cache.capacity:
        raise ValueError(f"{count} tokens do not fit a cache of {cache.capacity}")
    return batch, count


def _check_cache(decoder: Decoder, cache: Cache) -> None:
    if len(cache.layers) != len(decoder.layers):
        raise ValueError(
            f"the cache is another model's: it has {len(cache.layers)} layers, not "
            f"{len(decoder.layers)}"
        )
    sizes = cache.lengths.shape[0], cache.capacity, QType.F32, QType.F32
    requests = [CacheRequest(*sizes, full, None, _shapes_only=True) for full in (False, True)]
    for i, (layer, state) in enumerate(zip(decoder.layers, cache.layers, strict=True)):
        allowed = [_layout(layer.empty_state(request)) for request in requests]
        if _layout(state) not in allowed:
            raise ValueError(
                f"the cache is another model's: layer {i} has {_layout(state)}, not {allowed[0]}"
            )


def _layout(state: Any) -> str:
    arrays = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, QuantizedArray))
    window = f" for {state.size} tokens" if hasattr(state, "size") else ""
    return f"{type(state).__name__}{window} of {[x.shape for x in arrays]}"
