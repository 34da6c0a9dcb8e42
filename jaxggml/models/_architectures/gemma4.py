"""Gemma 4. Windowed and full layers have different heads, and the values are normalized.

Experts run beside the MLP. The E models give each layer an embedding of its own, and their last
layers read the keys and values of earlier ones.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxggml as jg
from jaxggml.models._architectures import gemma3
from jaxggml.models._conversion import Conversion
from jaxggml.models._registry import register
from jaxggml.models.layers import (
    Attention,
    Block,
    CacheRequest,
    Decoder,
    Experts,
    Linear,
    Mlp,
    Norm,
    Rope,
    SharedAttention,
    Source,
    Step,
    read_window,
)

_OWN_WIDTH = "embedding_length_per_layer_input"
_STILL = 1e30  # As a divisor, it stops a pair from turning.


class ValueNorm(NamedTuple):
    norm: Norm

    def __call__(self, v: jax.Array, step: Step) -> jax.Array:
        return self.norm(v)


class MlpAndExperts(NamedTuple):
    mlp: Mlp
    mlp_norm: Norm
    experts: Experts
    experts_norm: Norm

    def __call__(self, x: jax.Array, step: Step) -> jax.Array:
        routed = self.experts(x, step)
        return self.mlp_norm(self.mlp(x, step)) + self.experts_norm(routed)


class OwnEmbeddings(NamedTuple):
    """Gives each layer's input: a row of the token's own, mixed with its usual embedding."""

    table: Any
    projection: Linear
    norm: Norm
    size: int

    def __call__(self, tokens: jax.Array, x: jax.Array, step: Step) -> Sequence[jax.Array]:
        by_layer = *tokens.shape, -1, self.size
        rows = jg.get_rows(self.table, tokens).reshape(by_layer) * self.size**0.5
        projected = self.projection(x, step).reshape(by_layer) * x.shape[-1] ** -0.5
        inputs = (rows + self.norm(projected)) * 0.5**0.5
        return [inputs[:, :, i] for i in range(inputs.shape[2])]


class Layer(NamedTuple):
    block: Block
    own: tuple[Linear, Linear, Norm] | None  # The gate, projection and norm for the layer's input.
    scale: jax.Array | None

    def empty_state(self, request: CacheRequest) -> Any:
        return self.block.empty_state(request)

    def __call__(self, x: jax.Array, state: Any, step: Step) -> tuple[jax.Array, Any]:
        x, state = self.block(x, state, step)
        if self.own and step.layer_input is not None:
            gate, projection, norm = self.own
            x += norm(projection(jax.nn.gelu(gate(x, step)) * step.layer_input, step))
        return x if self.scale is None else x * self.scale[None, None], state


def attention(block: Source, window: int | None) -> Attention:
    rope: Any = Rope.read_local if window else Rope.read
    has_values = block.has("attn_v.weight") or block.has("attn_qkv.weight")
    own = Attention.read(block, window=window, rope=rope, head_norms=True, has_values=has_values)
    scale = block.number("attention.scale", 1.0)
    return own._replace(scale=scale, change_v=ValueNorm(Norm.read(block, None)))


def ffn(block: Source) -> Mlp | MlpAndExperts:
    mlp = Mlp.read(block, glu="geglu")
    if not block.has("ffn_gate_inp.weight"):
        return mlp
    experts = Experts.read(block, norm="pre_ffw_norm_2", glu="geglu")
    router_norm = experts.norm._replace(gain=block.floats("ffn_gate_inp.scale", block.width))
    norms = Norm.read(block, "post_ffw_norm_1"), Norm.read(block, "post_ffw_norm_2")
    experts = experts._replace(router_norm=router_norm, logit_scale=block.width**-0.5)
    return MlpAndExperts(mlp, norms[0], experts, norms[1])


def build(source: Source) -> Decoder:
    width, size = source.width, source.size(_OWN_WIDTH, 0)
    storing = source.layers - source.size("attention.shared_kv_layers", 0)
    windows = [read_window(source.block(i)) for i in range(source.layers)]
    # The others read what the last storing layer of their kind stores.
    sharing = {windows[i]: i for i in range(storing) if windows[i] in windows[storing:]}
    if storing < 1 or not sharing.keys() >= set(windows[storing:]):
        raise ValueError(f"{source.key('attention.shared_kv_layers')} leaves no keys to share")
    shared: dict[int | None, Attention] = {}

    def layer(block: Source) -> Layer:
        window = windows[index := block.index or 0]
        mixer: Attention | SharedAttention
        if index >= storing:
            mixer = SharedAttention.read(block, shared[window])
        elif index in sharing.values():
            mixer = shared[window] = attention(block, window)._replace(shares_as=f"layer {index}")
        else:
            mixer = attention(block, window)
        own = None
        if size:
            gate = Linear.read(block, "inp_gate", size, width, adaptable=True)
            up = Linear.read(block, "proj", width, size, adaptable=True)
            own = gate, up, Norm.read(block, "post_norm")
        scale = block.optional("layer_output_scale.weight", 1)
        return Layer(Block.read(block, mixer, ffn(block), post_norms=True), own, scale)

    decoder = Decoder.read(source, layer, embedding_scale=width**0.5)
    if not size:
        return decoder
    table = source.tensor("per_layer_token_embd.weight", source.vocabulary, source.layers * size)
    projection = Linear.read(
        source, "per_layer_model_proj", source.layers * size, width, adaptable=True
    )
    norm = Norm.read(source, "per_layer_proj_norm", size)
    return decoder._replace(layer_inputs=OwnEmbeddings(table, projection, norm, size))


def _read_full_heads(to: Conversion, sliding: list[bool]) -> tuple[int, int]:
    """The number of key heads in a full layer, and their size."""
    config, usual = to.config, (to.keys["attention.head_count_kv"], to.keys["attention.key_length"])
    count = config.integer("num_global_key_value_heads", usual[0])
    size = config.integer("global_head_dim", 512)
    stated = count if config.get("attention_k_eq_v") else usual[0], size
    if "per_layer_config" not in config:
        return stated
    changes = {int(i): own for i, own in (config["per_layer_config"] or {}).items()}
    found = set()
    for i, slides in enumerate(sliding):
        own = dict(changes.get(i, {}))
        heads = own.pop("num_key_value_heads", usual[0]), own.pop("head_dim", usual[1])
        found |= set() if slides else {heads}
        if own or len(found) > 1 or (slides and heads != usual):
            config.refuse("per_layer_config", "but only the heads of all full layers may differ")
    return found.pop()


def _read_ropes(to: Conversion, size: int) -> None:
    usual = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    both = to.config.within("rope_parameters", {"full_attention": usual})
    full = both.within("full_attention")
    if full["rope_type"] != "proportional":
        full.refuse("rope_type", "not proportional")
    turning = int(full.positive("partial_rotary_factor", 1) * size // 2)
    divisors = np.where(np.arange(size // 2) < turning, full.positive("factor", 1), _STILL)
    to.tensors["rope_freqs.weight"] = divisors.astype(np.float32)
    to.keys |= {"rope.freq_base": float(full.positive("rope_theta")), "rope.dimension_count": size}
    gemma3.read_local_rope(to, both.within("sliding_attention"), 10_000)
    for document in (full, both):
        document.refuse_unread()


def layout(to: Conversion) -> None:
    to.names |= {
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        **{f"post_feedforward_layernorm_{i}": f"post_ffw_norm_{i}" for i in (1, 2)},
    }


def convert(to: Conversion) -> None:
    config, keys = to.config, to.keys
    config.defaults(
        sliding_window=512, hidden_size_per_layer_input=256, vocab_size_per_layer_input=262_144
    )
    gemma3.read_common(to)
    config.expect("use_bidirectional_attention", None, False, "vision")
    usual = [(i + 1) % 6 > 0 for i in to.layers]
    # transformers makes the last layer a full one, whatever the settings say.
    sliding = [*to.read_layer_types("sliding_attention", usual)[:-1], False]
    local = keys["attention.key_length"]
    full_heads, size = _read_full_heads(to, sliding)
    _read_ropes(to, size)
    storing = len(sliding) - (shared := config.integer("num_kv_shared_layers", 0))
    widening = 2 if config.get("use_double_wide_mlp") else 1
    hidden, kv_heads = keys["feed_forward_length"], keys["attention.head_count_kv"]
    keys |= {
        "attention.sliding_window": config.positive("sliding_window"),
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": shared,
        "attention.head_count_kv": [kv_heads if slides else full_heads for slides in sliding],
        "feed_forward_length": [hidden * (1 if i < storing else widening) for i in to.layers],
        "rope.dimension_count_swa": local,
        _OWN_WIDTH: config.integer("hidden_size_per_layer_input", 0),
    }
    for name in ("key", "value"):
        keys |= {f"attention.{name}_length": size, f"attention.{name}_length_swa": local}
    if keys[_OWN_WIDTH] and config["vocab_size_per_layer_input"] != keys["vocab_size"]:
        config.refuse("vocab_size_per_layer_input", "which differs from vocab_size")
    has_experts = bool(config.get("enable_moe_block"))
    keys_are_values = config.get("attention_k_eq_v")
    if has_experts:
        to.read_experts("num_experts", used="top_k_experts")
        keys["expert_feed_forward_length"] = config.integer("moe_intermediate_size")
    for i, slides in enumerate(sliding):
        to.expected |= {f"blk.{i}.ffn_down_exps.scale": has_experts}
        to.expected |= {f"blk.{i}.layer_output_scale.weight": True}
        if i < storing:
            to.expected[f"blk.{i}.attn_v.weight"] = slides or not keys_are_values
        else:
            to.ignored.append(rf"layers\.{i}\.self_attn\.[kv]_.*")
    layout(to)
    to.harmless.append(
        "vocab_size_per_layer_input | num_experts | top_k_experts | .*_intermediate_size"
    )
    to.tokenizer_model = "gemma4"


register("gemma4", build, dict.fromkeys(("gemma4", "gemma4_text"), convert), layout=layout)
