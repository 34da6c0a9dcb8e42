"""One decoder for every architecture: a pure function of its weights, some tokens and a cache."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxggml import QType, empty_cache, fuse, get_rows
from jaxggml.models import _checks
from jaxggml.models._cache import Cache, LayerCache
from jaxggml.models._config import Config, Sizes
from jaxggml.models._gradients import with_wide_gradients
from jaxggml.models._layers import Attention, Experts, Linear, Mlp, Places, Weight, normalize


class Layer(NamedTuple):
    attention: Attention
    ffn: Mlp | Experts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """What `load` gives: a pytree, so that `jax.jit` takes the weights as arguments."""

    _config: Config
    _embeddings: Weight
    _rope_frequencies: jax.Array  # [head_size / 2], in radians per position
    _layers: tuple[Layer, ...]
    _output_norm: jax.Array
    _output: Linear

    def __repr__(self) -> str:
        return f"Model({self.config})"  # The default would print every weight.

    @property
    def config(self) -> Sizes:
        """The file's sizes, such as `vocabulary` and `context_length`."""
        return Sizes(**{f.name: getattr(self._config, f.name) for f in dataclasses.fields(Sizes)})

    def cache(
        self,
        batch: int,
        length: int,
        *,
        key_type: QType | str | None = None,
        value_type: QType | str | None = None,
    ) -> Cache:
        """An empty cache for `batch` sequences of up to `length` tokens.

        Its types default to F16 or, at the highest precision, F32.
        """
        sizes = _checks.integer("batch", batch, 1), _checks.integer("length", length, 1)
        shape = (*sizes, self._config.kv_heads, self._config.head_size)
        keys, values = self._config.cache_type(key_type), self._config.cache_type(value_type)
        sharding, lengths = None, jnp.zeros(batch, jnp.int32)
        if parallel := self._config.parallel:
            sharding = parallel.sharding(None, None, parallel.key_axis)
            lengths = jax.device_put(lengths, parallel.sharding())

        def empty(qtype: QType, scale: jax.Array | None) -> Weight:
            scale = scale if qtype == QType.F8_E4M3 else None
            return empty_cache(shape, qtype, scale=scale, sharding=sharding)

        layers = tuple(
            LayerCache(empty(keys, attention.key_scale), empty(values, attention.value_scale))
            for attention, _ in self._layers
        )
        return Cache(layers, lengths)

    def adapter_shapes(self) -> dict[str, tuple[int, ...]]:
        """The projections that take an adapter, such as "blk.0.attn_q", and their `(out, in)`."""
        return {
            f"blk.{i}.attn_{part}": getattr(layer.attention, part).weight.shape
            for i, layer in enumerate(self._layers)
            for part in ("q", "k", "v", "output")
        }

    def with_adapters(self, adapters: Mapping[str, tuple[ArrayLike, ArrayLike]]) -> "Model":
        """The model with LoRA adapters: each named projection of `x` gains `x @ down.T @ up.T`.

        Args:
            adapters: `(down, up)`, of shapes `[rank, in]` and `[out, rank]`, for some of the names
                in `adapter_shapes`.
        """
        layers, shapes = list(self._layers), self.adapter_shapes()
        for name, pair in adapters.items():
            adapter = _checks.adapter(name, pair, shapes)
            _, index, part = name.replace("attn_", "").split(".")
            attention, ffn = layers[int(index)]
            adapted = getattr(attention, part)._replace(adapter=adapter)
            layers[int(index)] = Layer(attention._replace(**{part: adapted}), ffn)
        return dataclasses.replace(self, _layers=tuple(layers))

    def __call__(
        self,
        tokens: ArrayLike,
        cache: Cache,
        *,
        lengths: ArrayLike | None = None,
        all_logits: bool = False,
    ) -> tuple[jax.Array, Cache]:
        """Appends `tokens` to the sequences in `cache`.

        A jitted function cannot raise, so the logits are NaN from a token on that is outside the
        vocabulary or the cache, and for a length outside `[0, T]`.

        Args:
            tokens: `[B, T]`.
            cache: From `Model.cache` or the last call. Donate it, or it is copied.
            lengths: `[B]`: how many of each row's tokens are real. The rest is padding, which
                leaves the cache alone and has logits of zero.
            all_logits: Whether to give the logits after every token, `[B, T, V]`.

        Returns:
            The float32 logits after each row's last real token, `[B, V]`, and the new cache.
        """
        config = self._config
        tokens = _checks.integers("tokens", tokens)
        lengths = None if lengths is None else _checks.integers("lengths", lengths)
        self._check_shapes(tokens, cache, lengths)
        starts, steps = cache.lengths, jnp.arange(tokens.shape[1], dtype=jnp.int32)
        places = self._places(starts, lengths, steps)
        real = places.real

        room = jnp.where(starts < 0, 0, cache.capacity - starts)[:, None]
        sound = (tokens >= 0) & (tokens < config.vocabulary) & (steps < room)
        x = jnp.where((real & ~sound)[..., None], jnp.nan, get_rows(self._embeddings, tokens))
        x *= config.embedding_scale
        counts, last = real.sum(axis=1, dtype=jnp.int32), None
        if not all_logits and tokens.shape[1] > 1:
            last, real = jnp.maximum(counts - 1, 0), counts[:, None] > 0
        logits, layers = _forward(cache.layers, self, x, places, last)
        if config.parallel:  # Each device has computed its part of the vocabulary.
            logits = jax.reshard(logits, config.parallel.sharding())
        logits /= config.logit_divisor
        if config.logit_softcap:
            logits = config.logit_softcap * jnp.tanh(logits / config.logit_softcap)
        if lengths is not None:
            logits = jnp.where(real[..., None], logits, 0)
            logits = jnp.where((lengths == counts)[:, None, None], logits, jnp.nan)
        # A negative length must not count its way up into the cache, past positions never written.
        ends = jnp.where(starts < 0, starts, starts + counts)
        return logits if all_logits else logits[:, 0], Cache(layers, ends)

    def _places(self, starts: jax.Array, lengths: jax.Array | None, steps: jax.Array) -> Places:
        positions = starts[:, None] + steps
        angles = positions.astype(jnp.float32)[..., None] * self._rope_frequencies
        real = jnp.ones_like(positions, bool) if lengths is None else steps < lengths[:, None]
        gain = self._config.rope.gain
        return Places(starts, lengths, real, gain * jnp.cos(angles), gain * jnp.sin(angles))

    def _check_shapes(self, tokens: jax.Array, cache: Cache, lengths: jax.Array | None) -> None:
        batch = cache.lengths.shape[0]
        if tokens.ndim != 2 or tokens.shape[0] != batch or tokens.size == 0:
            raise ValueError(
                f"tokens must be [B, T], with the cache's B of {batch} and a T of at least 1, "
                f"got {tokens.shape}"
            )
        if lengths is not None and lengths.shape != (batch,):
            raise ValueError(f"lengths must be [{batch}], got {lengths.shape}")
        if lengths is None and tokens.shape[1] > cache.capacity:
            raise ValueError(f"{tokens.shape[1]} tokens do not fit a cache of {cache.capacity}")
        actual = (len(cache.layers), *cache.layers[0].keys.shape[2:])
        if actual != (needed := (len(self._layers), self._config.kv_heads, self._config.head_size)):
            raise ValueError(
                f"the cache is another model's: its layers, heads and head size are {actual}, "
                f"not {needed}"
            )


@with_wide_gradients
@fuse
def _forward(
    cache: tuple[LayerCache, ...],
    model: Model,
    x: jax.Array,
    places: Places,
    only_token: jax.Array | None,
) -> tuple[jax.Array, tuple[LayerCache, ...]]:
    """From embeddings to logits: those of every token, or of `only_token[B]` in each sequence."""
    config, new_cache = model._config, []
    # Unrolled, because a scan would copy each layer's weights out of their stack.
    for layer, entries, window in zip(model._layers, cache, config.windows, strict=True):
        x, entries = _layer(config, layer, x, entries, places, window)
        new_cache.append(entries)
    if only_token is not None:
        x = jnp.take_along_axis(x, only_token[:, None, None], axis=1)
    return model._output(config, normalize(config, x, model._output_norm)), tuple(new_cache)


@functools.partial(jax.jit, static_argnames="window")  # Like layers are then traced once.
def _layer(
    config: Config,
    layer: Layer,
    x: jax.Array,
    cache: LayerCache,
    places: Places,
    window: int | None,
) -> tuple[jax.Array, LayerCache]:
    x, cache = layer.attention(config, x, cache, places, window)
    return layer.ffn(config, x, places), cache
