"""A decoder's sizes and constants, from the metadata of a GGUF file."""

import dataclasses
from typing import Literal

import jax
import numpy as np

from jaxggml import QType
from jaxggml._qtype import CACHE_TYPES
from jaxggml.models._metadata import Metadata, has_tokenizer, refuse_unused, required
from jaxggml.models._parallel import Parallel
from jaxggml.models._rope import Rope, read_rope
from jaxggml.models._settings import Settings

Precision = Literal["highest"] | None


@dataclasses.dataclass(frozen=True)
class Architecture:
    """What a file's `general.architecture` implies, and no other key says."""

    experts: Literal["never", "optional", "always"]
    rotate_halves: bool = False
    qk_norm: bool = False
    scales: bool = False  # Of the embeddings, attention, the residuals and the logits.
    sinks: bool = False
    sliding_window: bool = False
    expert_biases: bool = False  # The router has one too.
    glu: str = "swiglu"
    ffn_norm: str = "ffn_norm"


_MOST_LAYERS = 65_536
_ARCHITECTURES = {
    "llama": Architecture("optional"),
    "qwen2": Architecture("never", rotate_halves=True),
    "qwen3": Architecture("never", rotate_halves=True, qk_norm=True),
    "qwen3moe": Architecture("always", rotate_halves=True, qk_norm=True),
    "granite": Architecture("optional", scales=True),
    "granitemoe": Architecture("always", scales=True),
    "gpt-oss": Architecture(
        "always",
        rotate_halves=True,
        sinks=True,
        sliding_window=True,
        expert_biases=True,
        glu="swiglu_oai",
        ffn_norm="post_attention_norm",
    ),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    """The public part of a configuration, which is `model.config`."""

    layers: int
    vocabulary: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    context_length: int
    experts: int = 0
    experts_used: int = 0
    precision: Precision = None

    def cache_type(self, asked: QType | str | None) -> QType:
        """The type that `model.cache` gives for `asked`, or a `ValueError`."""
        default = "F32" if self.precision == "highest" else "F16"
        qtype = QType(default if asked is None else asked)
        if qtype not in CACHE_TYPES:
            known = ", ".join(map(str, CACHE_TYPES))
            raise ValueError(f"a cache cannot be {qtype}: its types are {known}")
        if self.head_size % qtype.block_size:
            raise ValueError(
                f"a {qtype} cache needs heads of a multiple of {qtype.block_size} values, "
                f"but the model's have {self.head_size}"
            )
        return qtype


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Sizes):
    architecture: Architecture
    hidden: int  # Of the MLP, or of each routed expert.
    norm_epsilon: float
    rope: Rope
    windows: tuple[int | None, ...]  # For each layer, how many tokens a query sees at most.
    attention_scale: float
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    shared_hidden: int = 0
    dtype: str = "float32"  # Of the activations that products read.
    parallel: Parallel | None = None


def read_config(metadata: Metadata) -> Config:
    name = str(required(metadata, "general.architecture"))
    if name not in _ARCHITECTURES:
        raise ValueError(
            f"unsupported architecture {name!r}: supported are {', '.join(_ARCHITECTURES)}"
        )
    architecture, settings = _ARCHITECTURES[name], Settings(metadata, name)
    if has_tokenizer(metadata):
        vocabulary = len(required(metadata, "tokenizer.ggml.tokens"))
    else:
        vocabulary = settings.size("vocab_size")
    config = _dense(architecture, settings, vocabulary)
    if architecture.experts == "always" or settings.size("expert_count", 0):
        config = _with_experts(config, settings)
    if architecture.sliding_window:
        config = _with_windows(config, settings)
    if architecture.scales:
        config = _with_scales(config, settings)
        _check_the_rest(config, settings)
    return config


def _dense(architecture: Architecture, settings: Settings, vocabulary: int) -> Config:
    heads = settings.size("attention.head_count")
    kv_heads = settings.size("attention.head_count_kv", heads)
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} key heads evenly")
    layers, width = settings.size("block_count"), settings.size("embedding_length")
    if layers > _MOST_LAYERS:
        raise ValueError(
            f"{settings.prefix}block_count is {layers:,}, past the limit of {_MOST_LAYERS:,}"
        )
    head_size = settings.size("attention.key_length", max(width // heads, 1))
    settings.expect("attention.value_length", head_size)
    settings.expect("attention.causal", True)
    # Files with experts keep their size in either key, and may lack the other.
    expert_hidden = settings.size("expert_feed_forward_length", 0)
    has_own = expert_hidden and settings.size("expert_count", 0)
    return Config(
        architecture=architecture,
        layers=layers,
        vocabulary=vocabulary,
        width=width,
        hidden=expert_hidden if has_own else settings.size("feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context_length=settings.size("context_length"),
        norm_epsilon=settings.number("attention.layer_norm_rms_epsilon", may_be_zero=True),
        rope=read_rope(settings, head_size, architecture.rotate_halves),
        windows=(None,) * layers,
        attention_scale=head_size**-0.5,
    )


def _with_experts(config: Config, settings: Settings) -> Config:
    experts = settings.size("expert_count")
    if config.architecture.experts == "never":
        raise ValueError(
            f"unsupported mixture of experts: {settings.prefix}expert_count is {experts}"
        )
    used = settings.size("expert_used_count")
    if used > experts:
        raise ValueError(
            f"{settings.prefix}expert_used_count is {used}, but there are only {experts} experts"
        )
    settings.expect("expert_gating_func", 1)  # A softmax.
    if (groups := settings.size("expert_group_count", 0)) > 1:
        raise ValueError(f"unsupported routing: {settings.prefix}expert_group_count is {groups}")
    shared = settings.size("expert_shared_feed_forward_length", 0)
    return dataclasses.replace(config, experts=experts, experts_used=used, shared_hidden=shared)


def _with_windows(config: Config, settings: Settings) -> Config:
    window, name = settings.size("attention.sliding_window"), "attention.sliding_window_pattern"
    settings.expect("rope.freq_base_swa", config.rope.base)
    sliding = settings.get(name, 2)
    if np.ndim(sliding) == 0:  # A period, whose last layer sees everything. 0 means that none does.
        period = settings.size(name, 2 if sliding else 0)
        sliding = [period == 0 or (i + 1) % period != 0 for i in range(config.layers)]
    if len(sliding) != config.layers:
        raise ValueError(
            f"{settings.prefix}{name} has {len(sliding)} entries for {config.layers} layers"
        )
    return dataclasses.replace(config, windows=tuple(window if s else None for s in sliding))


def _with_scales(config: Config, settings: Settings) -> Config:
    return dataclasses.replace(
        config,
        attention_scale=settings.number("attention.scale", config.attention_scale),
        embedding_scale=settings.number("embedding_scale", 1.0),
        residual_scale=settings.number("residual_scale", 1.0),
        logit_divisor=settings.number("logit_scale"),
    )


def _check_the_rest(config: Config, settings: Settings) -> None:
    """Granite's variants share its name, so any other key may only repeat what the decoder does."""
    implied = {
        "vocab_size": config.vocabulary,
        "expert_used_count": config.experts_used,
        "rope.scaling.finetuned": True,  # Granite's switch for RoPE as a whole.
    }
    for name, value in implied.items():
        settings.expect(name, value)
    settings.expect("expert_feed_forward_length", settings.size("feed_forward_length"))
    # Granite 4's dense files carry the keys of its hybrids, without the tensors that they describe.
    idle = (f"{settings.prefix}ssm.", f"{settings.prefix}expert_shared_feed_forward_length")
    refuse_unused("key", [key for key in settings.unread if not key.startswith(idle)])
