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
from jaxggml.models._adapters import pairs
from jaxggml.models._adapters.merging import merged
from jaxggml.models._cache import Cache, empty
from jaxggml.models._call import Wanted, call
from jaxggml.models._loss import cross_entropy
from jaxggml.models._recipe import Keys, Recipe, overridden
from jaxggml.models._registry import build_for
from jaxggml.models._structure import Sizes, read_structure
from jaxggml.models._weights import placed, prepared_weights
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
        given = {**self._weights, **weights}
        tensors = {
            name: jax.tree.map(jnp.asarray, w) if isinstance(w, QuantizedArray) else jnp.asarray(w)
            for name, w in given.items()
            if w is not None
        }
        if absent := given.keys() - tensors.keys() - self._weights.keys():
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
            other = ", or merge_adapters() first" if self._adapters else ""
            raise ValueError(
                f"a GGUF model cannot hold this one's {lost}; save the original{other}"
            )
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
        """The matrices that take an adapter, such as "blk.0.attn_q", and their `(out, in)`.

        A stack of E matrices, such as a layer's experts, has `(E, out, in)`.
        """
        return self._recipe.record(self._weights).adaptable

    def with_adapters(self, adapters: pairs.Adapters, *, scale: ArrayLike = 1.0) -> Model:
        """The model with LoRA adapters: each named matrix acts as if it had gained `up @ down`.

        That comes on top of any adapter that the matrix has already.

        Args:
            adapters: `(down, up)`, of shapes `[rank, in]` and `[out, rank]`, for some of the names
                in `adapter_shapes`. For a stack, they are `[E, rank, in]` and `[E, out, rank]`.
            scale: Multiplies each product. In PEFT it is `lora_alpha / r`.
        """
        checked = pairs.checked(adapters, self.adapter_shapes() if adapters else {}, scale)
        if parallel := self._recipe.parallel:
            checked = jax.tree.map(parallel.replicate, checked)
        for name in checked.keys() & self._adapters.keys():
            checked[name] = pairs.summed(self._adapters[name], checked[name])
        return dataclasses.replace(self, _adapters=self._adapters | checked)

    def merge_adapters(self, qtype: QType | str | None = None) -> Model:
        """The model with its adapters added to their weights, and so with none left.

        Args:
            qtype: The format of the sums; by default, each weight's own. Rounding to a coarse
                format can lose much of a small change, and "Q8_0" keeps more.
        """
        qtype, parallel, sums = None if qtype is None else QType(qtype), self._recipe.parallel, {}
        for stem, adapter in self._adapters.items():
            weight = self._weights[name := f"{stem}.weight"]
            whole = jax.tree.map(parallel.replicate, weight) if parallel else weight
            # Rounding a router would change which experts run.
            total = merged(name, whole, adapter, None if "ffn_gate_inp" in name else qtype)
            if parallel:
                total = placed(name, total, jax.tree.leaves(weight)[0].sharding)
            sums[name] = total
        return Model(self._recipe, self._weights).with_weights(sums)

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
        remat: bool = False,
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
            remat: Whether a gradient keeps only each layer's input, and computes the rest again.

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
            Wanted(bool(all_logits), tuple(sorted(set(names))), bool(remat)),
        )
        return tuple(results[: 2 if capture is None else 3])

    def cross_entropy(
        self,
        tokens: ArrayLike,
        targets: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        remat: bool = False,
    ) -> jax.Array:
        """The loss at each position of new sequences. Neither pass holds all the logits.

        Args:
            tokens: `[B, T]`.
            targets: `[B, T]`: the token that should follow each. A negative one has a loss of zero,
                and one past the vocabulary gives NaN.
            lengths: As in a call, and so is `remat`. Padding has a loss of zero.

        Returns:
            `float32[B, T]`, the negative log-probability of each target.
        """
        losses: jax.Array = cross_entropy(
            self._recipe,
            (self._weights, self._adapters),
            _checks.integers("tokens", tokens),
            _checks.integers("targets", targets),
            None if lengths is None else _checks.integers("lengths", lengths),
            bool(remat),
        )
        return losses


jax.tree_util.register_pytree_with_keys(
    Model, Model._flatten, lambda recipe, children: Model(recipe, *children)
)
jax.export.register_pytree_node_serialization(
    Model,
    serialized_name="jaxggml.Model",
    serialize_auxdata=Recipe.serialize,
    deserialize_auxdata=Recipe.deserialize,
)
