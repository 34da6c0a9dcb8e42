"""OLMoE, which normalizes all heads of Q together, and all those of K."""

from typing import NamedTuple

import jax

from jaxggml.models._conversion import Conversion
from jaxggml.models._registry import register, usual_layout
from jaxggml.models.layers import (
    Attention,
    Block,
    Decoder,
    Experts,
    Source,
    Step,
    read_window,
)


class NormOfAllHeads(NamedTuple):
    gain: jax.Array
    epsilon: float

    def __call__(self, heads: jax.Array, step: Step) -> jax.Array:
        # In JAX, which also sums across a mesh. On one device, `fuse` makes it an `rms_norm`.
        x = heads.reshape(*heads.shape[:2], -1).astype("float32")
        x *= jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.epsilon)
        return (x * self.gain[None, None]).astype(heads.dtype).reshape(heads.shape)


def layer(block: Source) -> Block:
    attention = Attention.read(block, window=read_window(block))
    q, k = (
        NormOfAllHeads(
            block.floats(f"{name}.weight", heads * attention.head_size), attention.norm.epsilon
        )
        for name, heads in (("attn_q_norm", attention.heads), ("attn_k_norm", attention.kv_heads))
    )
    experts = Experts.read(block, normalize=False)
    return Block.read(block, attention._replace(change_q=q, change_k=k), experts)


def build(source: Source) -> Decoder:
    return Decoder.read(source, layer)


def convert(to: Conversion) -> None:
    to.read_decoder(max_position_embeddings=4096, rms_norm_eps=1e-5, num_experts_per_tok=8)
    to.read_biases()
    to.read_experts("num_experts")
    to.config.expect("clip_qkv", None)
    heads = max(to.keys["attention.head_count"], 1)
    to.config.expect("head_dim", to.keys["embedding_length"] // heads, None)
    to.keys["expert_weights_norm"] = bool(to.config.get("norm_topk_prob"))
    to.read_rope()


register("olmoe", build, {"olmoe": convert}, layout=usual_layout)
