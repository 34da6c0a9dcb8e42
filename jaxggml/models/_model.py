"""A model: its tensors by name, and a pure function of those, some tokens and a cache."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxggml import QType, QuantizedArray, save_gguf
from jaxggml.models import _checks
from jaxggml.models._cache import Cache, empty
from jaxggml.models._call import call
from jaxggml.models._recipe import Keys, Recipe, overridden
from jaxggml.models._registry import build_for
from jaxggml.models._structure import Sizes, read_structure
from jaxggml.models._weights import prepared_weights
from jaxggml.models.layers import CacheRequest
from jaxggml.models.layers._source import Adapter, Weight
from jaxggml.models.layers._step import Router

_CAPTURES = ("hidden", "router_logits", "expert_ids", "expert_weights")


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """What `load` gives: a pytree, so that `jax.jit` takes the weights as arguments.

    Its architecture wires those into layers anew for each trace, so they are all that it holds.
    """

    _recipe: Recipe
    _weights: dict[str, Weight]
    _adapters: dict[str, Adapter] = dataclasses.field(default_factory=dict)

    def _flatten(self) -> tuple[list[tuple[Any, Any]], Recipe]:
        key = jax.tree_util.GetAttrKey
        return [(key("weights"), self._weights), (key("adapters"), self._adapters)], self._recipe

    def __repr__(self) -> str:
        return f"Model({self._recipe})"  # The default would print every weight.

    @property
    def config(self) -> Sizes:
        """The file's sizes, such as `vocabulary` and `context_length`."""
        return self._recipe.sizes

    @property
    def weights(self) -> Mapping[str, Weight]:
        """The tensors, by their GGUF names."""
        return dict(self._weights)

    def with_weights(
        self, weights: Mapping[str, Any], *, overrides: Mapping[str, Any] | None = None
    ) -> Model:
        """The model with some tensors replaced, added or, for None, removed.

        The number of experts follows the routers. Any other new size needs `overrides`, which is
        as in `load`.
        """
        recipe = self._recipe
        merged = {**self._weights, **weights}
        tensors = {
            name: jax.tree.map(jnp.asarray, w) if isinstance(w, QuantizedArray) else jnp.asarray(w)
            for name, w in merged.items()
            if w is not None
        }
        if absent := merged.keys() - tensors.keys() - self._weights.keys():
            raise ValueError(f"the model has no tensor {min(absent)} to remove")
        shapes, metadata = {name: w.shape for name, w in tensors.items()}, recipe.keys.metadata
        routers = {
            shapes[n][0] for n in weights if n.endswith("ffn_gate_inp.weight") and shapes.get(n)
        }
        if len(routers) == 1 and (count := routers.pop()) != self.config.experts:
            key = f"{metadata['general.architecture']}.expert_count"
            overrides = {key: count, **(overrides or {})}
        if overrides:
            metadata = overridden(metadata, overrides)
            recipe = dataclasses.replace(recipe, keys=Keys(metadata))
            if "general.architecture" in overrides:
                recipe = dataclasses.replace(
                    recipe, build=build_for(metadata["general.architecture"])
                )
        new = read_structure(recipe.build, metadata, shapes, self.config.precision, recipe.parallel)
        recipe = dataclasses.replace(recipe, sizes=new.sizes, suppressed=new.suppressed)
        prepared = prepared_weights(new, recipe.parallel, tensors, tensors.__getitem__)
        return Model(recipe, prepared).with_adapters(self._adapters)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a GGUF file with the model's tensors, and its metadata and tokenizer."""
        if self._adapters or self._recipe.router:
            lost = "adapters" if self._adapters else "router"
            raise ValueError(f"a GGUF model cannot hold this one's {lost}; save the original")
        save_gguf(path, self._weights, self._recipe.keys.metadata)

    def with_router(self, function: Router | None) -> Model:
        """The model with another choice of experts, or for None, the file's own again.

        Args:
            function: `function(logits, layer, default)` gives `(weights, ids)`, both `[B, T, k]`.
                The logits are `[B, T, E]`, and `default(logits)` is the file's routing.
        """
        if function is not None and not callable(function):
            raise TypeError(f"with_router takes a function or None, not {function!r:.60}")
        if function is not None and not self.config.experts:
            raise ValueError("the model has no experts to route")
        return dataclasses.replace(self, _recipe=dataclasses.replace(self._recipe, router=function))

    def adapter_shapes(self) -> dict[str, tuple[int, ...]]:
        """The projections that take an adapter, such as "blk.0.attn_q", and their `(out, in)`."""
        self._recipe.build(source := self._recipe.source(self._weights))
        return source._record.adaptable

    def with_adapters(self, adapters: Mapping[str, tuple[ArrayLike, ArrayLike]]) -> Model:
        """The model with LoRA adapters: each named projection of `x` gains `x @ down.T @ up.T`.

        That comes on top of any adapter that the projection has already.

        Args:
            adapters: `(down, up)`, of shapes `[rank, in]` and `[out, rank]`, for some of the names
                in `adapter_shapes`.
        """
        shapes = self.adapter_shapes() if adapters else {}
        checked = {name: _checks.adapter(name, pair, shapes) for name, pair in adapters.items()}
        for name in checked.keys() & self._adapters.keys():  # A sum of adapters has both ranks.
            downs, ups = zip(self._adapters[name], checked[name], strict=True)
            checked[name] = jnp.concatenate(downs), jnp.concatenate(ups, axis=1)
        return dataclasses.replace(self, _adapters=self._adapters | checked)

    def cache(
        self,
        batch: int,
        length: int,
        *,
        key_type: QType | str | None = None,
        value_type: QType | str | None = None,
        full: bool = False,
    ) -> Cache:
        """An empty cache for `batch` sequences of up to `length` tokens.

        Its types default to F16 or, at the highest precision, F32. With `full`, windowed layers
        keep every position.
        """
        sizes = _checks.integer("batch", batch, 1), _checks.integer("length", length, 1)
        types = self.config.cache_type(key_type), self.config.cache_type(value_type)
        request = CacheRequest(*sizes, *types, full, self._recipe.parallel)
        return empty(self._recipe.decoder(self._weights), request)

    def __call__(
        self,
        tokens: ArrayLike | None,
        cache: Cache | None = None,
        *,
        lengths: ArrayLike | None = None,
        all_logits: bool = False,
        embeddings: ArrayLike | None = None,
        capture: str | Iterable[str] | None = None,
    ) -> tuple[Any, ...]:
        """Appends `tokens` to the sequences in `cache`.

        A jitted function cannot raise, so the logits are NaN from a token on that is outside the
        vocabulary or the cache, and for a length outside `[0, T]`.

        Args:
            tokens: `[B, T]`. With `embeddings`, it may be None.
            cache: From `Model.cache` or the last call. Donate it, or it is copied. Without one,
                the sequences are new, and nothing is stored.
            lengths: `[B]`: how many of each row's tokens are real. The rest is padding, which
                leaves the cache alone and has logits of zero.
            all_logits: Whether to give the logits after every token, `[B, T, V]`.
            embeddings: `[B, T, width]`, in place of the tokens' rows of `token_embd.weight`.
            capture: Any of "hidden", "router_logits", "expert_ids" and "expert_weights".

        Returns:
            The float32 logits after each row's last real token, `[B, V]`, and the new cache. With
            `capture`, also `{name: {layer: array}}`.
        """
        names = [capture] if isinstance(capture, str) else list(capture or ())
        if unknown := [name for name in names if name not in _CAPTURES]:
            raise ValueError(f"cannot capture {unknown[0]!r}: there are {', '.join(_CAPTURES)}")
        results = call(
            self._recipe,
            (self._weights, self._adapters),
            None if tokens is None else _checks.integers("tokens", tokens),
            None if embeddings is None else _checks.floats("embeddings", embeddings),
            cache,
            None if lengths is None else _checks.integers("lengths", lengths),
            bool(all_logits),
            tuple(sorted(set(names))),
        )
        return tuple(results[: 2 if capture is None else 3])


jax.tree_util.register_pytree_with_keys(
    Model, Model._flatten, lambda recipe, children: Model(recipe, *children)
)
jax.export.register_pytree_node_serialization(
    Model,
    serialized_name="jaxggml.Model",
    serialize_auxdata=Recipe.serialize,
    deserialize_auxdata=Recipe.deserialize,
)
