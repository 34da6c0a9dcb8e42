"""A Hugging Face checkpoint, seen as the tensors and metadata of a GGUF file."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from numpy.typing import NDArray

from jaxggml import QType
from jaxggml._quantizer.checkpoint_config import model_metadata, rope_divisors
from jaxggml._quantizer.checkpoint_tokenizer import tokenizer_metadata
from jaxggml.models._config import Config, read_config
from jaxggml.models._settings import Settings
from jaxggml.models._tensors import build_model

Array = NDArray[Any]

_ONE_EXPERT = re.compile(r"model\.layers\.(\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight")
_EXPERT_PARTS = {"w1": "gate", "w2": "down", "w3": "up"}  # Mixtral's names.
_GRANITE_MLP = re.compile(
    r"model\.layers\.(\d+)\.(block_sparse_moe|shared_mlp)\.(in|out)put_linear"
)
_GPT_OSS_EXPERTS = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(gate_up|down)_proj(_\w+)?$")


class Tensor(NamedTuple):
    """A tensor that is read when it is needed."""

    shape: tuple[int, ...]
    type_id: int
    # One after another, as floats or as rows of blocks. A vector is a matrix of one row.
    matrices: Callable[[], Iterable[Array]]


class _Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Array]

    def changed(self, shape: tuple[int, ...], change: Callable[[Array], Array]) -> _Stored:
        return _Stored(shape, self.dtype, lambda: change(self.read()))


def read_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """`path` is the checkpoint's folder, or a safetensors file in it."""
    path.stat()
    folder = path if path.is_dir() else path.parent
    try:
        settings = _read_json(folder / "config.json")
        for optional in (folder / "tokenizer_config.json", folder / "chat_template.json"):
            if optional.exists():
                _read_json(optional)  # The gguf package reads it, and its errors name no file.
        metadata = model_metadata(settings)
        size = Settings(metadata, metadata["general.architecture"]).size("vocab_size")
        metadata |= tokenizer_metadata(folder, _read_json(folder / "tokenizer.json"), size)
        config, stored = read_config(metadata), _stored_tensors(path, folder)
        if settings.get("tie_word_embeddings"):
            stored.pop("lm_head.weight", None)
        tensors = dict(_renamed(stored, metadata["general.architecture"], config))
        if (divisors := rope_divisors(settings, config.head_size)) is not None:
            tensors["rope_freqs.weight"] = Tensor(
                divisors.shape, QType.F32, lambda: [divisors[None]]
            )
    except KeyError as error:
        raise ValueError(f"the checkpoint in {folder} lacks {error}") from None
    except UnicodeDecodeError as error:  # The JSON files have been checked by then.
        raise ValueError(f"a chat template in {folder} is not UTF-8: {error}") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f"the checkpoint in {folder} has a value of a wrong type: {error}"
        ) from error
    # Building a decoder of shapes alone finds any tensor that is missing, spare or of a wrong size.
    jax.eval_shape(lambda: build_model(config, tensors, lambda n: jnp.empty(tensors[n].shape)))
    return metadata, dict(sorted(tensors.items(), key=lambda item: _natural_order(item[0])))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_text("utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return document


def _natural_order(name: str) -> list[str]:
    return [part.zfill(8) if part.isdigit() else part for part in name.split(".")]


def _stored_tensors(path: Path, folder: Path) -> dict[str, _Stored]:
    def read(file: Path, name: str) -> Array:
        # Opened anew, so that the pages of earlier tensors do not stay resident.
        with safetensors.safe_open(file, "numpy") as opened:
            tensor: Array = opened.get_tensor(name)
        return tensor

    if (index := folder / "model.safetensors.index.json").exists():
        files = [folder / name for name in set(_read_json(index)["weight_map"].values())]
    else:
        files = [folder / "model.safetensors" if path.is_dir() else path]
    stored = {}
    for file in sorted(files):
        try:
            with safetensors.safe_open(file, "numpy") as opened:
                for name in opened.keys():  # noqa: SIM118 (it is not iterable)
                    header = opened.get_slice(name)
                    shape, dtype = tuple(header.get_shape()), header.get_dtype()
                    stored[name] = _Stored(shape, dtype, functools.partial(read, file, name))
        except safetensors.SafetensorError as error:
            raise ValueError(f"{file}: {error}") from None
    return stored


def _renamed(
    stored: Mapping[str, _Stored], architecture: str, config: Config
) -> Iterator[tuple[str, Tensor]]:
    ids = {name: id_ for id_, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(ids[architecture], config.layers)
    for original, tensor in stored.items():
        parts: Iterable[tuple[str, _Stored]] = ()
        if match := _ONE_EXPERT.fullmatch(original):
            if match[2] == "0":
                yield _stack_of_experts(match, stored, config.experts)
        elif match := _GRANITE_MLP.match(original):
            parts = _granite_mlp(match, tensor, config)
        elif match := _GPT_OSS_EXPERTS.match(original):
            parts = _gpt_oss_experts(match, stored)
        elif not original.endswith("rotary_emb.inv_freq"):
            suffixed = original + ".weight" * original.endswith(".sinks")
            name = names.get_name(suffixed, try_suffixes=(".weight", ".bias")) or original
            name = name.replace("ffn_norm", config.architecture.ffn_norm)
            if re.search(r"attn_[qk]\.", name) and not config.rope.halves:
                pair_up = functools.partial(_interleave_halves, head_size=config.head_size)
                tensor = tensor.changed(tensor.shape, pair_up)
            parts = [(name, tensor)]
        yield from ((name, _as_tensor(name, part)) for name, part in parts)


def _as_tensor(name: str, stored: _Stored) -> Tensor:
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


def _stack_of_experts(
    first: re.Match[str], stored: Mapping[str, _Stored], count: int
) -> tuple[str, Tensor]:
    part = _EXPERT_PARTS.get(first[3], first[3].removesuffix("_proj"))
    name = f"blk.{first[1]}.ffn_{part}_exps.weight"
    originals = (first[0].replace(".experts.0.", f".experts.{i}.") for i in range(count))
    experts = [_as_tensor(name, stored[original]) for original in originals]
    if len({(expert.shape, expert.type_id) for expert in experts}) != 1:
        raise ValueError(f"the experts of {name} differ in shape or type, or config.json has none")
    shape, type_id, _ = experts[0]
    return name, Tensor(
        (count, *shape), type_id, lambda: (m for e in experts for m in e.matrices())
    )


def _granite_mlp(
    match: re.Match[str], tensor: _Stored, config: Config
) -> list[tuple[str, _Stored]]:
    kind = "_exps" if match[2] == "block_sparse_moe" else "_shexp" if config.experts else ""
    name = f"blk.{match[1]}.ffn_{{}}{kind}.weight".format
    if match[3] == "out":
        return [(name("down"), tensor)]
    *leading, rows, columns = tensor.shape
    half = (*leading, rows // 2, columns)
    return [
        (name("gate"), tensor.changed(half, lambda both: both[..., : rows // 2, :])),
        (name("up"), tensor.changed(half, lambda both: both[..., rows // 2 :, :])),
    ]


def _gpt_oss_experts(
    match: re.Match[str], stored: Mapping[str, _Stored]
) -> list[tuple[str, _Stored]]:
    tensor, ending = stored[match[0]], match[3]
    if ending == "_scales":
        return []
    if ending == "_blocks":
        tensor = _mxfp4(tensor, stored[match[0].replace("_blocks", "_scales")])
    elif ending is None:
        experts, inputs, outputs = tensor.shape
        tensor = tensor.changed((experts, outputs, inputs), lambda stack: stack.mT)
    name = f"blk.{match[1]}.ffn_{{}}_exps.{'bias' if ending == '_bias' else 'weight'}".format
    if match[2] == "down":
        return [(name("down"), tensor)]
    half = (tensor.shape[0], tensor.shape[1] // 2, *tensor.shape[2:])
    return [
        (name("gate"), tensor.changed(half, lambda both: both[:, 0::2])),
        (name("up"), tensor.changed(half, lambda both: both[:, 1::2])),
    ]


def _mxfp4(codes: _Stored, exponents: _Stored) -> _Stored:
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

    return _Stored((*leading, 32 * blocks), "MXFP4", read)
