"""llama.cpp's LoRA files: GGUF with `X.weight.lora_a` and `X.weight.lora_b` for each matrix."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxggml import GGUFError, GGUFFile, dequantize, open_gguf, save_gguf
from jaxggml.models._adapters.joined import Pair
from jaxggml.models._metadata import Metadata

_ALPHA = "adapter.lora.alpha"  # Products are scaled by alpha / rank, or not at all if it is 0.
_TENSOR = re.compile(r"(.+)\.weight\.lora_[ab]")


def write_lora(path: Path, adapters: Mapping[str, Pair], model: Metadata) -> None:
    with contextlib.suppress(GGUFError):
        if path.is_file() and open_gguf(path).metadata.get("general.type") != "adapter":
            raise ValueError(f"{path} is a GGUF file but no adapter, so it is not replaced")
    ranks = {up.shape[-1] for _, up in adapters.values()}
    metadata = _identity(model) | {"general.type": "adapter", "adapter.type": "lora"}
    metadata[_ALPHA] = np.float32(ranks.pop() if len(ranks) == 1 else 0)
    tensors = {
        f"{name}.weight.lora_{letter}": factor
        for name, pair in adapters.items()
        for letter, factor in zip("ab", pair, strict=True)
    }
    save_gguf(path, tensors, metadata)


def read_lora(path: Path, model: Metadata) -> dict[str, Pair]:
    """With the file's scale multiplied into each `up`."""
    file = open_gguf(path)
    for key, wanted in ({"general.type": "adapter", "adapter.type": "lora"}).items():
        if (found := file.metadata.get(key)) != wanted:
            raise ValueError(f"it is not a LoRA adapter: {key} is {found!r}, not {wanted!r}")
    for key, own in _identity(model).items():
        if (found := file.metadata.get(key, own)) != own:
            raise ValueError(f"it is for another model: {key} is {found}, not {own}")
    if (key := "adapter.alora.invocation_tokens") in file.metadata:
        raise ValueError(f"it has {key}: an adapter that starts at some tokens is not supported")
    alpha = file.metadata.get(_ALPHA, 0)
    if not isinstance(alpha, int | float | np.number) or not np.isfinite(alpha):
        raise ValueError(f"{_ALPHA} must be a number, not {alpha!r:.60}")
    adapters = {}
    for tensor in file:
        if not (match := _TENSOR.fullmatch(tensor)):
            raise ValueError(f"its tensor {tensor} is neither a lora_a nor a lora_b")
        if match[1] not in adapters:
            down, up = _pair(file, match[1])
            adapters[match[1]] = down, up * np.float32(alpha / up.shape[-1] if alpha else 1)
    return adapters


def _pair(file: GGUFFile, name: str) -> Pair:
    names = [f"{name}.weight.lora_{letter}" for letter in "ab"]
    if missing := [own for own in names if own not in file]:
        raise ValueError(f"it lacks the tensor {missing[0]}")
    down, up = (np.atleast_2d(dequantize(file[own])) for own in names)
    # The embeddings' factors are transposed. They are refused later, for their name.
    if (not up.size or down.shape[-2] != up.shape[-1]) and name != "token_embd":
        raise ValueError(f"the factors of {name} have no common rank: {down.shape}, {up.shape}")
    return down, up


def _identity(model: Metadata) -> dict[str, object]:
    """Names and shapes alone would let an adapter pass for that of a deeper model."""
    keys = "general.architecture", f"{model['general.architecture']}.block_count"
    return {key: model[key] for key in keys}
