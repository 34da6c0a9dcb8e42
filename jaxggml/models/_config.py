"""A decoder's sizes and constants, from the metadata of a GGUF file."""

import dataclasses
from typing import Literal

import jax
import numpy as np

from jaxggml import QType
from jaxggml._core.qtype import CACHE_TYPES
from jaxggml.models._metadata import Metadata, has_tokenizer, required, token_ids
from jaxggml.models._parallel import Parallel
from jaxggml.models._rope import Rope, read_rope
from jaxggml.models._settings import Settings
from jaxggml.models._unread import refuse_unread

Precision = Literal["highest"] | None


@dataclasses.dataclass(frozen=True)
class Architecture:
    """What a file's `general.architecture` implies, and no other key says."""

    experts: Literal["never", "optional", "always"]
    rotate_halves: bool = False
    qk_norm: bool = False
    granite: bool = False  # `logit_scale` divides, and `rope.scaling.finetuned` turns RoPE on.
    sinks: bool = False
    window_period: int = 0  # If not 0, it has a window, in all but every so many layers.
    expert_biases: bool = False  # The router has one too.
    glu: str = "swiglu"
    ffn_norm: str = "ffn_norm"


_MOST_LAYERS = 65_536
_ARCHITECTURES = {
    "llama": Architecture("optional"),
    "qwen2": Architecture("never", rotate_halves=True),
    "qwen3": Architecture("never", rotate_halves=True, qk_norm=True),
    "qwen3moe": Architecture("always", rotate_halves=True, qk_norm=True),
    "granite": Architecture("optional", granite=True),
    "granitemoe": Architecture("always", granite=True),
    "gpt-oss": Architecture(
        "always",
        rotate_halves=True,
        sinks=True,
        window_period=2,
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
    attention_softcap: float = 0.0  # Both are 0 for none.
    logit_softcap: float = 0.0
    shared_hidden: int = 0
    routing_scale: float = 1.0
    normalizes_routing: bool = True
    suppressed: tuple[int, ...] = ()  # Tokens that are never sampled.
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
    config = _with_scales(_dense(architecture, settings, vocabulary), settings)
    if architecture.experts == "always" or settings.size("expert_count", 0):
        config = _with_experts(config, settings)
    if architecture.window_period or settings.size("attention.sliding_window", 0):
        config = _with_windows(config, settings)
    _check_implied(config, settings)
    refuse_unread(
        metadata,
        settings,
        experts=bool(config.experts),
        windows=any(config.windows),
        yarn=config.rope.ramp is not None,
    )
    suppressed = token_ids(metadata, "tokenizer.ggml.suppress_tokens", vocabulary)
    if len(suppressed) == vocabulary:
        raise ValueError("tokenizer.ggml.suppress_tokens leaves no token to choose")
    return dataclasses.replace(config, suppressed=suppressed)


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
    settings.expect("expert_gating_func", 1, 0)  # A softmax, or none stated.
    if (groups := settings.size("expert_group_count", 0)) > 1:
        raise ValueError(f"unsupported routing: {settings.prefix}expert_group_count is {groups}")
    return dataclasses.replace(
        config,
        experts=experts,
        experts_used=used,
        shared_hidden=settings.size("expert_shared_feed_forward_length", 0),
        routing_scale=settings.number("expert_weights_scale", 1.0),
        normalizes_routing=settings.flag("expert_weights_norm", True),
    )


def _with_windows(config: Config, settings: Settings) -> Config:
    window, name = settings.size("attention.sliding_window"), "attention.sliding_window_pattern"
    settings.expect("rope.freq_base_swa", config.rope.base)
    for size in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings.expect(f"{size}_swa", config.head_size)
    sliding = settings.get(name, config.architecture.window_period)
    if np.ndim(sliding) == 0:  # A period, whose last layer sees everything. 0 means that none does.
        period = settings.size(name, config.architecture.window_period) if sliding else 0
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
        logit_divisor=settings.number("logit_scale") if config.architecture.granite else 1.0,
        attention_softcap=settings.number("attn_logit_softcapping", 0.0),
        logit_softcap=settings.number("final_logit_softcapping", 0.0),
    )


def _check_implied(config: Config, settings: Settings) -> None:
    """These keys may only repeat what the decoder does."""
    implied: dict[str, float | str] = {
        "attention.causal": True,
        "attention.rope_pattern": True,
        "attention.value_length": config.head_size,
        "embedding_length_out": config.width,
        "hidden_activation": "silu",
    }
    if config.architecture.granite:
        implied["rope.scaling.finetuned"] = True
        implied["expert_feed_forward_length"] = settings.size("feed_forward_length")
    else:  # Some architectures multiply by it, and others divide.
        settings.expect("logit_scale", 1, 0)
    for name, value in implied.items():
        settings.expect(name, value)
    # The tensors' shapes decide the first, and files with experts may have any second.
    for name in ("vocab_size", "feed_forward_length"):
        settings.get(name, 0)
