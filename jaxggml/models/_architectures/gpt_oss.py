"""gpt-oss: attention sinks, a window in every other layer, and experts with biases."""

import functools

from jaxggml.models._conversion import Conversion, Stored
from jaxggml.models._registry import register
from jaxggml.models.layers import Attention, Block, Decoder, Experts, Rope, Source, read_window

_THETA, _TRAINED = 150_000, 4096
_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": _TRAINED,
    "truncate": False,
}


def rope(block: Source, head_size: int) -> Rope:
    # OpenAI's ramp is not truncated to whole pairs, but most files are older than the key for that.
    trained = block.size("rope.scaling.original_context_length", block.size("context_length"))
    is_openais = (block.number("rope.freq_base", 10000.0), trained) == (_THETA, _TRAINED)
    return Rope.read(block, head_size, truncates=not is_openais)


def layer(block: Source) -> Block:
    block.size("attention.sliding_window")
    attention = Attention.read(block, window=read_window(block, period=2), rope=rope)
    sinks = block.floats("attn_sinks.weight", attention.heads, split=("heads",))
    experts = Experts.read(block, norm="post_attention_norm", glu="swiglu_oai", biased=True)
    return Block.read(block, attention._replace(sinks=sinks), experts)


def build(source: Source) -> Decoder:
    return Decoder.read(source, layer)


def _by_output(stack: Stored) -> Stored:
    """Floats have a row for each input, where MXFP4 and GGUF have one for each output."""
    if stack.dtype == "MXFP4":
        return stack
    experts, inputs, outputs = stack.shape
    return stack.changed(lambda x: x.mT, (experts, outputs, inputs))


def _alternating(both: Stored, kind: str) -> dict[str, Stored]:
    both = _by_output(both) if kind == "weight" else both
    experts, rows, *rest = both.shape
    return {
        f"ffn_gate_exps.{kind}": both.changed(
            lambda x: x[:, 0::2], (experts, rows - rows // 2, *rest)
        ),
        f"ffn_up_exps.{kind}": both.changed(lambda x: x[:, 1::2], (experts, rows // 2, *rest)),
    }


def layout(to: Conversion) -> None:
    to.names |= {
        "self_attn.sinks": "attn_sinks.weight",
        "post_attention_layernorm": "post_attention_norm",
    }
    to.names |= {
        f"experts.{part}_proj_bias": f"ffn_{part}_exps.bias" for part in ("gate_up", "down")
    }
    to.changes[r"ffn_down_exps\.weight"] = _by_output
    for kind in ("weight", "bias"):
        to.changes[rf"ffn_gate_up_exps\.{kind}"] = functools.partial(_alternating, kind=kind)


def convert(to: Conversion) -> None:
    to.read_decoder(
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        head_dim=64,
        num_experts_per_tok=4,
        sliding_window=128,
        attention_bias=True,
    )
    to.read_biases()
    to.read_experts()
    to.config.expect("swiglu_alpha", 1.702)
    to.config.expect("swiglu_limit", 7)
    to.keys["expert_feed_forward_length"] = to.keys["feed_forward_length"]
    to.read_windows(True, period=2, follows_types=True)
    to.read_rope(_THETA, _ROPE)
    to.biases |= {"ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"}
    layout(to)


register("gpt-oss", build, {"gpt_oss": convert}, layout=layout)
