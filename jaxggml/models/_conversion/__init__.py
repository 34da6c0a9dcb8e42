"""What an architecture says of a Hugging Face checkpoint, for it to become a GGUF file.

The reference is transformers. Each setting and tensor is used, known to change nothing, or refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from jaxggml.models._conversion import rope as _rope
from jaxggml.models._conversion.document import Document
from jaxggml.models._conversion.stored import Array, Stored, halves, interleave_halves
from jaxggml.models.layers import yarn_gain

__all__ = ["Conversion", "Document", "Stored"]

# Takes a tensor, and gives it changed, or several tensors by their names.
Change = Callable[[Stored], Stored | dict[str, Stored]]

_MOST_LAYERS = 2**17  # The file is refused for so many before a list of them could fill the memory.
_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **dict.fromkeys(("mlp.gate", "mlp.router", "block_sparse_moe.gate"), "ffn_gate_inp"),
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}


class Conversion:
    """An architecture's function for a `model_type` reads `config`, and fills in the rest.

    Attributes:
        config: The settings of config.json, or of its `text_config`.
        keys: GGUF's metadata, without the architecture's name.
        names: GGUF's names for the checkpoint's, without a layer's number. A name that lacks
            `.weight` or `.bias` stands for both.
        changes: For tensors whose new names match a pattern. The last that matches applies.
        biases: The matrices that have a bias.
        expected: Whether a tensor must be there or not, where the architecture would take either.
        tensors: Further ones, as NumPy vectors.
        harmless: Patterns for the settings that have no effect.
        ignored: Patterns for the checkpoint's tensors that have none.
        tokenizer_model: The `tokenizer.ggml.model` for a vocabulary in SentencePiece's style.
    """

    def __init__(self, config: Document) -> None:
        self.config = config
        self.keys: dict[str, Any] = {}
        self.names = dict(_NAMES)
        self.changes: dict[str, Change] = {
            rf"ffn_gate_up{kind}\.weight": functools.partial(halves, kind=kind)
            for kind in ("", "_exps", "_shexp")
        }
        self.biases: set[str] = set()
        self.expected: dict[str, bool] = {}
        self.tensors: dict[str, Array] = {}
        self.harmless: list[str] = []
        self.ignored = [r".*rotary_emb\.inv_freq"]  # transformers computes it anew too.
        self.tokenizer_model = "llama"
        self._ropes: list[Document] = []
        self._has_layer_types = False

    @property
    def layers(self) -> range:
        return range(min(self.keys["block_count"], _MOST_LAYERS))

    def read_decoder(self, **defaults: Any) -> None:
        """The settings that every model has. `defaults` are transformers' for this type."""
        config = self.config
        config.defaults(**{"rms_norm_eps": 1e-6} | defaults)
        if "hidden_activation" not in defaults:
            config.expect("hidden_act", "silu", "swish")
        config.expect("is_causal", True)
        config.expect("position_embedding_type", "rope", None)
        width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        head_size = config.integer("head_dim", 0) or width // max(heads, 1)
        kv_heads = config.integer("num_key_value_heads", 0) or heads
        if kv_heads > 0 and heads % kv_heads:
            config.refuse("num_key_value_heads", "which does not divide num_attention_heads")
        self.keys |= {
            "block_count": config.integer("num_hidden_layers"),
            "context_length": config.integer("max_position_embeddings"),
            "embedding_length": width,
            "feed_forward_length": config.integer("intermediate_size"),
            "vocab_size": config["vocab_size"],
            "attention.head_count": heads,
            "attention.head_count_kv": kv_heads,
            "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
            "attention.key_length": head_size,
            "attention.value_length": head_size,
        }

    def read_biases(self, attention: tuple[str, ...] = _ATTENTION, mlp: bool = False) -> None:
        """`attention_bias` gives one to each of `attention`. `mlp_bias` is read if `mlp`."""
        if self.config.get("attention_bias"):
            self.biases.update(attention)
        if mlp and self.config.get("mlp_bias"):
            self.biases.update(("ffn_gate", "ffn_up", "ffn_down"))

    def read_rope(
        self,
        theta: float = 10_000,
        default: Mapping[str, Any] | None = None,
        *,
        columns: int | None = None,
        partial: float | None = None,
        parameters: Document | None = None,
        usual_gain: Callable[[float], float] = yarn_gain,
    ) -> Document:
        """Gives the parameters, from which the caller may read more.

        Args:
            theta: transformers' default.
            default: The same for all the parameters.
            columns: How many of a head's are turned, if that is not all of them, or a part.
            partial: The default of `partial_rotary_factor`, if this type reads it.
            parameters: If they are not in the usual place.
            usual_gain: As the architecture gives it to `Rope.read`.
        """
        config, rope = self.config, parameters or self.rope_parameters(default)
        columns = columns or self.keys["attention.key_length"]
        if partial is None:
            for document in (config, rope):
                document.expect("partial_rotary_factor", 1, None)
        else:
            outer = config.get("partial_rotary_factor", partial) or 1
            columns = int(columns * rope.positive("partial_rotary_factor", outer))
        context = self.keys["context_length"]
        keys, divisors = _rope.read_rope(config, rope, theta, columns, context, usual_gain)
        self.keys |= keys
        if divisors is not None:
            self.tensors["rope_freqs.weight"] = divisors
        self._ropes.append(rope)
        return rope

    def rope_parameters(self, default: Mapping[str, Any] | None = None) -> Document:
        """Of the old name and the new, the old one wins. The default is for neither."""
        default = default if self.config.get("rope_parameters") is None else None
        name = "rope_scaling" if self.config.get("rope_scaling") else "rope_parameters"
        return self.config.within(name, default)

    def interleave_rope(self) -> None:
        """Reorders the rows of Q and K, for an architecture whose RoPE pairs neighbours."""
        pair_up = functools.partial(interleave_halves, head_size=self.keys["attention.key_length"])
        self.changes[r"attn_[qk]\.(weight|bias)"] = lambda tensor: tensor.changed(pair_up)

    def read_experts(self, *names: str, used: str = "num_experts_per_tok") -> None:
        """Their number is under any of `names`, and `used` names how many a token takes."""
        names = (*names, "num_local_experts", "num_experts")
        given = [name for name in dict.fromkeys(names) if name in self.config] or [names[0]]
        if len(counts := set(map(self.config.integer, given))) > 1:
            self.config.refuse(given[-1], f"which contradicts {given[0]}")
        self.keys |= {"expert_count": counts.pop(), "expert_used_count": self.config.integer(used)}

    def read_layer_types(self, kind: str, implied: list[bool]) -> list[bool]:
        """Whether each layer is of this kind rather than `full_attention`."""
        self._has_layer_types = True
        if (kinds := self.config.get("layer_types")) is None:
            return implied
        if len(kinds) != len(implied) or not {*kinds} <= {"full_attention", kind}:
            self.config.refuse("layer_types", f"not full_attention or {kind} for each layer")
        return [own == kind for own in kinds]

    def read_windows(
        self, is_on: bool, first: int = 0, period: int = 0, *, follows_types: bool = False
    ) -> None:
        """Which layers have the `sliding_window`.

        Args:
            is_on: Whether any does.
            first: The first layer that does.
            period: The last of every so many does not, as the architecture assumes too.
            follows_types: Whether `layer_types` decides, or may only repeat the other settings.
        """
        window = self.config.integer("sliding_window", 0) * is_on
        if is_on and self.config.get("sliding_window") is not None:
            self.config.positive("sliding_window")
        assumed = [period == 0 or (i + 1) % period > 0 for i in self.layers]
        implied = [window > 0 and i >= first and slides for i, slides in enumerate(assumed)]
        sliding = self.read_layer_types("sliding_attention", implied)
        if sliding != implied and not (follows_types and window):
            self.config.refuse("layer_types", "which contradicts the other settings of the window")
        if any(sliding) or period:
            self.keys["attention.sliding_window"] = self.config.positive("sliding_window")
            if sliding != assumed:
                self.keys["attention.sliding_window_pattern"] = sliding

    def _finish(self) -> None:
        if not self._has_layer_types:
            # transformers would ignore it in a prompt, and apply it as it generates.
            if 0 < self.config.integer("sliding_window", 0) < self.keys["context_length"]:
                self.config.refuse("sliding_window", "but this type of model has none")
            self.read_windows(False)
        for rope in self._ropes:
            rope.refuse_unread(_rope.HARMLESS)
