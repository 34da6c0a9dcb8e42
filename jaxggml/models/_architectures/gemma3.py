"""Gemma 3: a norm after each block too, and five windowed layers in six, with their own RoPE."""

from typing import Any

from jaxggml.models._conversion import Conversion, Document
from jaxggml.models._registry import register, usual_layout
from jaxggml.models.layers import Attention, Block, Decoder, Mlp, Rope, Source, read_window

_PERIOD = 6
_LAYERS_OF_27B = 62


def layer(block: Source) -> Block:
    window = read_window(block, _PERIOD)
    rope: Any = Rope.read_local if window else Rope.read
    attention = Attention.read(block, window=window, rope=rope, head_norms=True)
    if block.layers == _LAYERS_OF_27B:  # Its files do not say that it scales by another size.
        scale = block.number("attention.scale", (block.width / attention.heads) ** -0.5)
        attention = attention._replace(scale=scale)
    return Block.read(block, attention, Mlp.read(block, glu="geglu"), post_norms=True)


def build(source: Source) -> Decoder:
    Rope.read(source, source.size("attention.key_length"))  # Even if every layer has a window.
    return Decoder.read(source, layer, embedding_scale=source.width**0.5)


def read_common(to: Conversion) -> None:
    """What Gemma 4 has too."""
    config = to.config
    to.read_decoder(
        max_position_embeddings=131_072,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        hidden_activation="gelu_pytorch_tanh",
    )
    config.expect("hidden_activation", "gelu_pytorch_tanh")
    to.read_biases()
    if config.get("final_logit_softcapping") is not None:
        to.keys["final_logit_softcapping"] = float(config.positive("final_logit_softcapping"))
    to.names |= {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    to.harmless.append("cache_implementation | hidden_act")


def read_local_rope(to: Conversion, local: Document, theta: float) -> None:
    for name in ("rope_type", "type"):
        local.expect(name, "default")
    to.keys["rope.freq_base_swa"] = float(local.positive("rope_theta", theta))
    local.refuse_unread()


def convert(to: Conversion) -> None:
    config = to.config
    config.defaults(vocab_size=262_208, sliding_window=4096)
    read_common(to)
    to.keys["attention.scale"] = config.positive("query_pre_attn_scalar", 256) ** -0.5
    period = config.positive("sliding_window_pattern", _PERIOD)
    kinds = ["sliding_attention" if (i + 1) % period else "full_attention" for i in to.layers]
    config.defaults(layer_types=kinds)
    to.read_windows(True, period=_PERIOD, follows_types=True)

    both = config.within("rope_parameters")
    # The old name applies to the full layers, and wins.
    full = {**(both.get("full_attention") or {}), **(config.get("rope_scaling") or {})}
    to.read_rope(1e6, parameters=Document("the full layers' RoPE", full))
    local_theta = config.positive("rope_local_base_freq", 10_000)
    read_local_rope(to, both.within("sliding_attention"), local_theta)
    both.refuse_unread()
    # The checkpoint has its gains less 1.
    to.changes[r".*norm\.weight"] = lambda gain: gain.computed(lambda x: x + 1)


register("gemma3", build, dict.fromkeys(("gemma3", "gemma3_text"), convert), layout=usual_layout)
