"""A layer with its residual connections, and the stack of layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax

from jaxggml.models.layers._basic import Linear, Norm
from jaxggml.models.layers._source import Source, Weight
from jaxggml.models.layers._states import CacheRequest
from jaxggml.models.layers._step import Function, Step


class Block(NamedTuple):
    """Adds to the residual stream what `mixer` gives, and then what `ffn` does."""

    mixer: Any  # Has `empty_state(request)`, and `mixer(x, state, step)` gives `(update, state)`.
    ffn: Function
    mixer_post_norm: Norm | None = None  # These two take the updates.
    ffn_post_norm: Norm | None = None
    residual_scale: float = 1.0

    @classmethod
    def read(cls, block: Source, mixer: Any, ffn: Function, post_norms: bool = False) -> Block:
        names = ("post_attention_norm", "post_ffw_norm")
        after_mixer, after_ffn = (Norm.read(block, n) if post_norms else None for n in names)
        return cls(mixer, ffn, after_mixer, after_ffn, block.number("residual_scale", 1.0))

    def empty_state(self, request: CacheRequest) -> Any:
        return self.mixer.empty_state(request)

    def __call__(self, x: jax.Array, state: Any, step: Step) -> tuple[jax.Array, Any]:
        def add(x: jax.Array, update: jax.Array, norm: Norm | None) -> jax.Array:
            return x + self.residual_scale * (norm(update) if norm else update)

        update, state = self.mixer(x, state, step)
        x = add(x, update, self.mixer_post_norm)
        return add(x, self.ffn(x, step), self.ffn_post_norm), state


class LayerInputs(Protocol):
    """Takes the tokens and their embeddings, and gives each layer's `step.layer_input`."""

    def __call__(self, tokens: jax.Array, x: jax.Array, step: Step, /) -> Sequence[jax.Array]: ...


class Decoder(NamedTuple):
    """A whole model. Each layer is like a `Block`, and gives the new residual stream."""

    embeddings: Weight
    layers: tuple[Any, ...]
    norm: Norm
    output: Linear
    embedding_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_softcap: float = 0.0  # 0 for none.
    layer_inputs: LayerInputs | None = None

    @classmethod
    def read(
        cls,
        source: Source,
        layer: Callable[[Source], Any],
        *,
        embedding_scale: float = 1.0,
        logit_divisor: float | None = None,
    ) -> Decoder:
        """`layer` reads one from its `source.block`. It is called for each in their order."""
        layers = tuple(layer(source.block(i)) for i in range(source.layers))
        shape = source.vocabulary, source.width
        if logit_divisor is None:  # Some architectures multiply by it, and others divide.
            source.expect("logit_scale", 1, 0)
        head = embeddings = source.tensor("token_embd.weight", *shape, split=("vocabulary",))
        if source.has("output.weight"):
            head = source.tensor("output.weight", *shape, split=("vocabulary",))
        return cls(
            embeddings,
            layers,
            Norm.read(source, "output_norm"),
            Linear(head, source.optional("output.bias", shape[0], split=("vocabulary",))),
            source.number("embedding_scale", embedding_scale),
            logit_divisor or 1.0,
            source.number("final_logit_softcapping", 0.0),
        )
