"""A checkpoint's tensors under GGUF's names, and in its layouts."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from jaxggml import QType
from jaxggml._quantizer.checkpoint.config import Model
from jaxggml._quantizer.checkpoint.shards import Array, Stored
from jaxggml._quantizer.tensor import Tensor
from jaxggml.models._config import Config

_EMBEDDINGS, _HEAD = "token_embd.weight", "output.weight"
_NAMES = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **dict.fromkeys(("mlp.gate", "mlp.router", "block_sparse_moe.gate"), "ffn_gate_inp"),
    **dict.fromkeys(("block_sparse_moe.router", "block_sparse_moe.router.layer"), "ffn_gate_inp"),
}
_EXPERT_PARTS = {"w1": "gate", "w2": "down", "w3": "up"}  # Mixtral's names.

_LAYER = re.compile(r"layers\.(\d+)\.(.*)")
_ONE_EXPERT = re.compile(r"\w+\.experts\.(\d+)\.(\w+)\.weight")
_GRANITE_MLP = re.compile(r"(block_sparse_moe|shared_mlp)\.(in|out)put_linear\.weight")
_ALL_EXPERTS = re.compile(r"\w+\.experts\.(gate_up|down)_proj(_bias|_blocks|_scales)?")

Parts = list[tuple[str, Stored]]


def gguf_tensors(stored: Mapping[str, Stored], model: Model, config: Config) -> dict[str, Tensor]:
    """A tensor that GGUF has no name for keeps its own, which the decoder then refuses."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in _renamed(stored, config):
        if tensors.setdefault(name, tensor) is not tensor:
            raise ValueError(f"the checkpoint has two tensors for {name}")
    _tie(tensors, model.is_tied)
    _check_biases(tensors, model.biases, config.layers)
    if (divisors := model.rope_divisors) is not None:
        tensors["rope_freqs.weight"] = Tensor(divisors.shape, QType.F32, lambda: [divisors[None]])
    return tensors


def _tie(tensors: dict[str, Tensor], is_tied: bool | None) -> None:
    """As in transformers, a head that differs from the embeddings is not tied to them."""
    if is_tied is False and _HEAD not in tensors:
        raise ValueError("the checkpoint has no lm_head.weight, and tie_word_embeddings is false")
    if is_tied and _HEAD in tensors:
        head = tensors.pop(_HEAD)
        embeddings = tensors.setdefault(_EMBEDDINGS, head)
        if not all(map(np.array_equal, head.matrices(), embeddings.matrices())):
            tensors[_HEAD] = head


def _check_biases(tensors: Iterable[str], biases: Iterable[str], layers: int) -> None:
    """The decoder takes any that a file has, but transformers only those that config.json gives."""
    present = {name for name in tensors if name.endswith(".bias")}
    expected = {f"blk.{i}.{name}.bias" for i in range(layers) for name in biases}
    if missing := expected - present:
        raise ValueError(f"config.json implies the tensor {min(missing)}, which is not there")
    if spare := present - expected:
        raise ValueError(f"config.json has no use for the tensor {min(spare)}")


def _renamed(stored: Mapping[str, Stored], config: Config) -> Iterator[tuple[str, Tensor]]:
    for original, tensor in stored.items():
        short = original.removeprefix("model.")  # Checkpoints without a head lack this.
        stem, _, ending = short.rpartition(".")
        if short.endswith("rotary_emb.inv_freq"):  # transformers computes it anew too.
            continue
        parts: Parts | None = None
        if layer := _LAYER.fullmatch(short):
            block, expert = f"blk.{layer[1]}.", _ONE_EXPERT.fullmatch(layer[2])
            if expert and int(expert[1]) < config.experts:
                if expert[1] == "0":
                    part = _EXPERT_PARTS.get(expert[2], expert[2].removesuffix("_proj"))
                    name = f"{block}ffn_{part}_exps.weight"
                    yield name, _stack_of_experts(name, original, stored, config.experts)
                elif original.replace(f".experts.{expert[1]}.", ".experts.0.") not in stored:
                    yield original, _as_tensor(original, tensor)
                continue
            if (own := _of_layer(layer[2], original, stored, config)) is not None:
                parts = [(block + name, part) for name, part in own]
        elif stem in _NAMES and ending in ("weight", "bias"):
            parts = [(f"{_NAMES[stem]}.{ending}", tensor)]
        for name, part in [(original, tensor)] if parts is None else parts:
            yield name, _as_tensor(name, part)


def _of_layer(
    name: str, original: str, stored: Mapping[str, Stored], config: Config
) -> Parts | None:
    """For what follows a layer's number. None if that is unknown."""
    tensor, (stem, _, ending) = stored[original], name.rpartition(".")
    if match := _GRANITE_MLP.fullmatch(name):
        kind = "_exps" if match[1] == "block_sparse_moe" else "_shexp" if config.experts else ""
        return _halves(tensor, kind) if match[2] == "in" else [(f"ffn_down{kind}.weight", tensor)]
    if match := _ALL_EXPERTS.fullmatch(name):
        if config.architecture.expert_biases:
            return _gpt_oss_experts(match, original, stored)
        if not match[2]:
            return (
                [("ffn_down_exps.weight", tensor)]
                if match[1] == "down"
                else _halves(tensor, "_exps")
            )
    if name == "self_attn.sinks":
        return [("attn_sinks.weight", tensor)]
    names = _LAYER_NAMES | {"post_attention_layernorm": config.architecture.ffn_norm}
    if stem not in names or ending not in ("weight", "bias"):
        return None
    if names[stem] in ("attn_q", "attn_k") and not config.rope.halves:
        pair_up = functools.partial(_interleave_halves, head_size=config.head_size)
        tensor = tensor.changed(tensor.shape, pair_up)
    return [(f"{names[stem]}.{ending}", tensor)]


def _as_tensor(name: str, stored: Stored) -> Tensor:
    if stored.dtype not in ("F32", "F16", "BF16", "MXFP4"):
        raise ValueError(f"{name} has the type {stored.dtype}; supported are F32, F16 and BF16")
    # llama.cpp adds and multiplies by these in float32 alone, and routers are too small to save on.
    widened = len(stored.shape) < 2 or name.endswith((".bias", "ffn_gate_inp.weight"))

    def matrices() -> Array:
        values = np.atleast_2d(stored.read())
        values = values if values.ndim > 2 else values[None]
        return values.astype(np.float32) if widened else values

    return Tensor(stored.shape, QType("F32" if widened else stored.dtype), matrices)


def _interleave_halves(weight: Array, head_size: int) -> Array:
    """Puts the two rows that RoPE rotates together side by side, as GGUF has them."""
    halves = weight.reshape(-1, 2, head_size // 2, *weight.shape[1:])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def _stack_of_experts(name: str, first: str, stored: Mapping[str, Stored], count: int) -> Tensor:
    originals = (first.replace(".experts.0.", f".experts.{i}.") for i in range(count))
    experts = [_as_tensor(name, stored[original]) for original in originals]
    if len({(expert.shape, expert.type_id) for expert in experts}) != 1:
        raise ValueError(f"the experts of {name} differ in shape or type")
    shape, type_id, _ = experts[0]
    return Tensor((count, *shape), type_id, lambda: (m for e in experts for m in e.matrices()))


def _halves(both: Stored, kind: str) -> Parts:
    """The gate's rows, and then those of the other matrix."""
    *leading, rows, columns = both.shape
    half, odd = (*leading, rows // 2, columns), (*leading, rows - rows // 2, columns)
    return [
        (f"ffn_gate{kind}.weight", both.changed(half, lambda x: x[..., : rows // 2, :])),
        (f"ffn_up{kind}.weight", both.changed(odd, lambda x: x[..., rows // 2 :, :])),
    ]


def _gpt_oss_experts(
    match: re.Match[str], original: str, stored: Mapping[str, Stored]
) -> Parts | None:
    tensor, ending = stored[original], match[2]
    if ending == "_scales":
        return [] if original.replace("_scales", "_blocks") in stored else None
    if ending == "_blocks":
        tensor = _mxfp4(tensor, stored[original.replace("_blocks", "_scales")])
    elif ending is None:
        experts, inputs, outputs = tensor.shape
        tensor = tensor.changed((experts, outputs, inputs), lambda stack: stack.mT)
    name = f"ffn_{{}}_exps.{'bias' if ending == '_bias' else 'weight'}".format
    if match[1] == "down":
        return [(name("down"), tensor)]
    experts, rows, *rest = tensor.shape
    return [
        (name("gate"), tensor.changed((experts, rows - rows // 2, *rest), lambda x: x[:, 0::2])),
        (name("up"), tensor.changed((experts, rows // 2, *rest), lambda x: x[:, 1::2])),
    ]


def _mxfp4(codes: Stored, exponents: Stored) -> Stored:
    """The checkpoint has neighbours in one byte, where ggml has values 16 apart."""
    *leading, blocks = exponents.shape
    if (codes.shape, codes.dtype, exponents.dtype) != ((*exponents.shape, 16), "U8", "U8"):
        raise ValueError(f"MXFP4 codes of shape {codes.shape} do not fit {exponents.shape} scales")

    def read() -> Array:
        pairs = codes.read()
        early, late = pairs[..., :8], pairs[..., 8:]
        out = np.empty((*exponents.shape, QType.MXFP4.block_bytes), np.uint8)
        out[..., 0] = exponents.read()
        out[..., 1::2] = early & 15 | late << 4
        out[..., 2::2] = early >> 4 | late & 0xF0
        return out.reshape(*leading, -1)

    return Stored((*leading, 32 * blocks), "MXFP4", read)
