"""Writes a model file with a real model's shapes and types, and random weights."""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from jaxggml.testing._blocks import decode, random_blocks

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Model:
    architecture: str
    layers: int
    width: int
    hidden: int  # Of the MLP, or of one expert.
    heads: int
    kv_heads: int
    vocabulary: int
    context: int
    rope_base: float
    epsilon: float
    head_size: int = 128
    experts: int = 0
    experts_used: int = 0
    tied: bool = False  # Whether the embeddings are the output matrix too.
    mix: str = "Q4_K_M"  # Or Q8_0.


MODELS = {
    "llama-3-8b": Model("llama", 32, 4096, 14336, 32, 8, 128256, 8192, 5e5, 1e-5),
    "qwen3-30b-a3b": Model(
        "qwen3moe", 48, 2048, 768, 32, 4, 151936, 40960, 1e6, 1e-6, experts=128, experts_used=8
    ),
    "smollm2-135m": Model(
        "llama", 30, 576, 1536, 9, 3, 49152, 8192, 1e5, 1e-5, 64, tied=True, mix="Q8_0"
    ),
    "granite-1b-a400m": Model(
        "granitemoe", 24, 1024, 512, 16, 8, 49155, 131072, 1.5e6, 1e-6, 64, 32, 8, tied=True
    ),
}

# A prime above the number of rows in any matrix, so that tiling repeats no row within one.
_POOL_BLOCKS = 262139
_WEIGHT_RMS = 0.01
# Embeddings outweigh what the layers add, so tokens stay distinct and choose different experts.
_EMBEDDING_RMS = 4.0


def tensors(model: Model) -> Iterator[tuple[str, str, Shape]]:
    """The name, type and shape of each tensor."""
    width, hidden, eighth = model.width, model.hidden, model.layers // 8
    q_width, kv_width = model.heads * model.head_size, model.kv_heads * model.head_size
    stack, suffix = ((model.experts,), "_exps") if model.experts else ((), "")
    usual, finer = ("Q4_K", "Q6_K") if model.mix == "Q4_K_M" else (model.mix, model.mix)
    yield "token_embd", finer if model.tied else usual, (model.vocabulary, width)
    yield "output_norm", "F32", (width,)
    if not model.tied:
        yield "output", finer, (model.vocabulary, width)
    for i in range(model.layers):
        # llama-quantize favours the first and last eighth of the layers, and every third between.
        favoured = not eighth <= i < 7 * model.layers // 8 or (i - eighth) % 3 == 2
        mixed = finer if favoured else usual
        yield f"blk.{i}.attn_norm", "F32", (width,)
        yield f"blk.{i}.attn_q", usual, (q_width, width)
        yield f"blk.{i}.attn_k", usual, (kv_width, width)
        yield f"blk.{i}.attn_v", mixed, (kv_width, width)
        yield f"blk.{i}.attn_output", usual, (width, q_width)
        yield f"blk.{i}.ffn_norm", "F32", (width,)
        yield f"blk.{i}.ffn_gate{suffix}", usual, (*stack, hidden, width)
        yield f"blk.{i}.ffn_up{suffix}", usual, (*stack, hidden, width)
        yield f"blk.{i}.ffn_down{suffix}", mixed, (*stack, width, hidden)
        if model.experts:
            yield f"blk.{i}.ffn_gate_inp", "F32", (model.experts, width)
        if model.architecture.startswith("qwen3"):
            yield f"blk.{i}.attn_q_norm", "F32", (model.head_size,)
            yield f"blk.{i}.attn_k_norm", "F32", (model.head_size,)


def write(model: Model, path: Path) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    _add_metadata(writer, model)
    for name, type_name, shape in tensors(model):
        qtype = gguf.GGMLQuantizationType[type_name]
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, qtype))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), size, qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for data in _contents(model):
        writer.write_tensor_data(data)
    writer.close()


def _add_metadata(writer: gguf.GGUFWriter, model: Model) -> None:
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{model.mix}"])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(model.vocabulary)
    writer.add_block_count(model.layers)
    writer.add_context_length(model.context)
    writer.add_embedding_length(model.width)
    # Qwen's files give the width of all the used experts here, and Granite's that of one.
    wide = model.architecture == "qwen3moe"
    writer.add_feed_forward_length(model.hidden * (model.experts_used if wide else 1))
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_rope_freq_base(model.rope_base)
    writer.add_layer_norm_rms_eps(model.epsilon)
    if model.experts:
        writer.add_expert_count(model.experts)
        writer.add_expert_used_count(model.experts_used)
        writer.add_expert_feed_forward_length(model.hidden)
    if model.architecture.startswith("granite"):
        writer.add_embedding_scale(12.0)
        writer.add_residual_scale(0.22)
        writer.add_attention_scale(1 / model.head_size)
        writer.add_logit_scale(6.0)


def _contents(model: Model) -> Iterator[NDArray[Any]]:
    rng = np.random.default_rng(0)
    most = max(math.prod(shape) for _, _, shape in tensors(model)) // gguf.QK_K
    quantized = {type_name for _, type_name, _ in tensors(model)} - {"F32"}
    pools = {type_name: _pool(type_name, _WEIGHT_RMS, most) for type_name in quantized}
    for name, type_name, shape in tensors(model):
        if len(shape) == 1:
            yield np.ones(shape, np.float32)
        elif type_name == "F32":
            yield rng.normal(0, _WEIGHT_RMS, shape).astype(np.float32)
        else:
            blocks, own = math.prod(shape) // gguf.QK_K, name == "token_embd"
            pool = _pool(type_name, _EMBEDDING_RMS, blocks) if own else pools[type_name]
            yield pool[rng.integers(_POOL_BLOCKS) :][:blocks]


def _pool(type_name: str, rms: float, blocks: int) -> NDArray[np.uint8]:
    """Tiled, so that a slice of `blocks` can start anywhere in the first tile."""
    unscaled = decode(random_blocks(type_name, (256, gguf.QK_K)), type_name).std()
    tile = random_blocks(type_name, (_POOL_BLOCKS, gguf.QK_K), gain=rms / unscaled)
    return np.tile(tile, (1 + math.ceil(blocks / _POOL_BLOCKS), 1))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model_files", description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("path", type=Path, help="the GGUF file to write")
    parser.add_argument("--layers", type=int, metavar="N", help="default: as in the real model")
    arguments = parser.parse_args()
    model = MODELS[arguments.model]
    if arguments.layers is not None:
        if arguments.layers < 1:
            parser.error("--layers must be at least 1")
        model = dataclasses.replace(model, layers=arguments.layers)
    write(model, arguments.path)


if __name__ == "__main__":
    main()
