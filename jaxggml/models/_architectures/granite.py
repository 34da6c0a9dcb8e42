"""Granite: a Llama with four scale factors, and sometimes routed and shared experts."""

from jaxggml.models._architectures import llama
from jaxggml.models._conversion import Conversion
from jaxggml.models._registry import register
from jaxggml.models.layers import Decoder, Source

_SCALES = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def build(source: Source) -> Decoder:
    source.expect("rope.scaling.finetuned", True)  # Here, it says whether there is RoPE at all.
    source.expect("expert_feed_forward_length", source.size("feed_forward_length"))
    return Decoder.read(source, llama.layer, logit_divisor=source.number("logit_scale"))


def with_experts(source: Source) -> Decoder:
    source.size("expert_count")
    return build(source)


def _read_common(to: Conversion, mlp_bias: bool) -> None:
    to.read_decoder(max_position_embeddings=2048)
    to.keys |= {key: to.config.positive(name, 1.0) for name, key in _SCALES.items()}
    to.read_biases(mlp=mlp_bias)
    to.read_rope()


def dense_layout(to: Conversion) -> None:
    to.interleave_rope()
    to.names |= {"shared_mlp.input_linear": "ffn_gate_up", "shared_mlp.output_linear": "ffn_down"}


def experts_layout(to: Conversion) -> None:
    to.interleave_rope()
    for module, kind in (("block_sparse_moe", "exps"), ("shared_mlp", "shexp")):
        to.names[f"{module}.input_linear"] = f"ffn_gate_up_{kind}"
        to.names[f"{module}.output_linear"] = f"ffn_down_{kind}"
    for router in ("block_sparse_moe.router", "block_sparse_moe.router.layer"):
        to.names[router] = "ffn_gate_inp"


def from_dense(to: Conversion) -> None:
    _read_common(to, mlp_bias=True)
    dense_layout(to)


def from_experts(to: Conversion) -> None:
    _read_common(to, mlp_bias=False)
    to.config.defaults(num_experts_per_tok=2)
    to.read_experts()
    experts_layout(to)


def from_shared(to: Conversion) -> None:
    from_experts(to)
    if shared := to.config.integer("shared_intermediate_size", 0):
        to.keys["expert_shared_feed_forward_length"] = shared


register("granite", build, {"granite": from_dense}, layout=dense_layout)
register(
    "granitemoe",
    with_experts,
    {"granitemoe": from_experts, "granitemoeshared": from_shared},
    layout=experts_layout,
)
