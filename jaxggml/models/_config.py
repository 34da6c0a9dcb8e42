"""A decoder's sizes and constants, from the metadata of a GGUF file."""

import dataclasses
import math
from typing import Any, Literal

import jax
import numpy as np

from jaxggml import QType
from jaxggml.models._metadata import Metadata, has_tokenizer, refuse_unused, required

Precision = Literal["highest"] | None

_ARCHITECTURES = ("llama", "granite", "granitemoe")
_CACHE_TYPES = ("F32", "F16", "BF16", "F8_E4M3", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    vocabulary: int
    width: int
    hidden: int  # Of the MLP, or of each routed expert.
    heads: int
    kv_heads: int
    head_size: int
    context_length: int
    norm_epsilon: float
    rope_base: float
    rope_stretch: float
    attention_scale: float
    windows: tuple[int | None, ...]  # For each layer, how many tokens a query sees at most.
    precision: Precision = None
    dtype: str = "float32"  # Of the activations that products read.
    rotate_halves: bool = False  # Whether RoPE pairs a head's two halves, or neighbours.
    rope_gain: float = 1.0
    glu: str = "swiglu"
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    experts: int = 0
    experts_used: int = 0
    shared_hidden: int = 0

    def cache_type(self, asked: QType | str | None) -> QType:
        default = "F32" if self.precision == "highest" else "F16"
        qtype = QType(default if asked is None else asked)
        if qtype.name not in _CACHE_TYPES:
            raise ValueError(f"a cache cannot be {qtype}: its types are {', '.join(_CACHE_TYPES)}")
        if self.head_size % qtype.block_size:
            raise ValueError(
                f"a {qtype} cache needs heads of a multiple of {qtype.block_size} values, "
                f"but the model's have {self.head_size}"
            )
        return qtype


class _Settings:
    """The keys under the architecture's name. It remembers which have not been read."""

    def __init__(self, metadata: Metadata, architecture: str) -> None:
        self._metadata = metadata
        self.prefix = f"{architecture}."
        self.unread = {key for key in metadata if key.startswith(self.prefix)}

    def get(self, name: str, default: Any = None) -> Any:
        key = self.prefix + name
        self.unread.discard(key)
        if default is None:
            return required(self._metadata, key)
        return self._metadata.get(key, default)

    def size(self, name: str, default: int | None = None) -> int:
        size = self.get(name, default)
        if not isinstance(size, int | np.integer) or (size < 1 and size != default):
            raise ValueError(f"{self.prefix}{name} must be one positive integer, not {size}")
        return int(size)

    def number(self, name: str, default: float | None = None, may_be_zero: bool = False) -> float:
        """As in llama.cpp, a zero mostly asks for the default."""
        number = self.get(name, default)
        if isinstance(number, int | float | np.number):
            if 0 < number < math.inf or (may_be_zero and number == 0):
                return float(number)
            if number == 0 and default is not None:
                return default
        raise ValueError(f"{self.prefix}{name} must be one positive number, not {number}")

    def expect(self, name: str, value: float) -> None:
        if not np.array_equal(actual := self.get(name, value), value):
            raise ValueError(f"{self.prefix}{name} is {actual}, but the decoder needs {value}")


def read_config(metadata: Metadata) -> Config:
    architecture = required(metadata, "general.architecture")
    if architecture not in _ARCHITECTURES:
        raise ValueError(
            f"unsupported architecture {architecture!r}: supported are {', '.join(_ARCHITECTURES)}"
        )
    settings = _Settings(metadata, architecture)
    if has_tokenizer(metadata):
        vocabulary = len(required(metadata, "tokenizer.ggml.tokens"))
    else:
        vocabulary = settings.size("vocab_size")
    config = _llama(settings, vocabulary)
    if architecture == "granitemoe":
        config = _with_experts(config, settings)
    elif experts := settings.size("expert_count", 0):
        raise ValueError(
            f"unsupported mixture of experts: {architecture}.expert_count is {experts}"
        )
    if architecture != "llama":
        config = _with_scales(config, settings)
        _check_the_rest(config, settings)
    return config


def _llama(settings: _Settings, vocabulary: int) -> Config:
    heads = settings.size("attention.head_count")
    kv_heads = settings.size("attention.head_count_kv", heads)
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} key heads evenly")
    width = settings.size("embedding_length")
    head_size = settings.size("attention.key_length", max(width // heads, 1))
    rotated = settings.size("rope.dimension_count", head_size)
    if rotated != head_size or rotated % 2:
        raise ValueError(f"unsupported RoPE over {rotated} of a head's {head_size} dimensions")
    return Config(
        layers=settings.size("block_count"),
        vocabulary=vocabulary,
        width=width,
        hidden=settings.size("feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context_length=settings.size("context_length"),
        norm_epsilon=settings.number("attention.layer_norm_rms_epsilon", may_be_zero=True),
        rope_base=settings.number("rope.freq_base", 10000.0),
        rope_stretch=_rope_stretch(settings),
        windows=(None,) * settings.size("block_count"),
        attention_scale=head_size**-0.5,
    )


def _rope_stretch(settings: _Settings) -> float:
    scaling = settings.get("rope.scaling.type", "linear")
    if scaling not in ("none", "linear"):
        raise ValueError(f"unsupported RoPE scaling {scaling!r}: only 'linear' is supported")
    settings.expect("rope.scaling.attn_factor", 1)
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1.0))
    return factor if scaling == "linear" else 1.0


def _with_experts(config: Config, settings: _Settings) -> Config:
    experts, used = settings.size("expert_count"), settings.size("expert_used_count")
    if used > experts:
        raise ValueError(
            f"{settings.prefix}expert_used_count is {used}, but there are only {experts} experts"
        )
    shared = settings.size("expert_shared_feed_forward_length", 0)
    return dataclasses.replace(config, experts=experts, experts_used=used, shared_hidden=shared)


def _with_scales(config: Config, settings: _Settings) -> Config:
    return dataclasses.replace(
        config,
        attention_scale=settings.number("attention.scale", config.attention_scale),
        embedding_scale=settings.number("embedding_scale", 1.0),
        residual_scale=settings.number("residual_scale", 1.0),
        logit_divisor=settings.number("logit_scale"),
    )


def _check_the_rest(config: Config, settings: _Settings) -> None:
    """Any other key may only repeat what the decoder does anyway."""
    implied = {
        "vocab_size": config.vocabulary,
        "attention.value_length": config.head_size,
        "attention.causal": True,
        "expert_used_count": config.experts_used,
        "expert_feed_forward_length": config.hidden,
        "rope.scaling.finetuned": True,  # Granite's switch for RoPE as a whole.
    }
    for name, value in implied.items():
        settings.expect(name, value)
    settings.get("rope.scaling.original_context_length", 0)  # Linear scaling does not need it.
    refuse_unused("key", settings.unread)
