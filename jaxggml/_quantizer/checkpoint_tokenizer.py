"""GGUF's metadata for a Hugging Face checkpoint's tokenizer.json and the files beside it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jaxggml._quantizer.checkpoint_config import Json
from jaxggml.models._pretokenizers import name_of_steps
from jaxggml.models._tokenizer import TokenType

_SPECIAL_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def tokenizer_metadata(folder: Path, tokenizer: Json, size: int) -> dict[str, Any]:
    """For a model that has embeddings for `size` tokens, which may be more than there are."""
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise ValueError(f"unsupported tokenizer: {model['type']}, not BPE")
    tokens, types = _vocabulary(tokenizer, size)
    special = gguf.SpecialVocab(folder, n_vocab=size)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    steps = list(_steps(tokenizer.get("pre_tokenizer")))
    values: dict[str, Any] = {"tokens": tokens, "token_type": types}
    if model.get("byte_fallback"):
        # SentencePiece orders its merges by the scores of what they make.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        scores = np.array([-ranks.get(token, len(merges)) for token in tokens], np.float32)
        prefixed = any(
            step["type"] == "Prepend" or step.get("prepend_scheme") in ("first", "always")
            for step in (*steps, *_steps(tokenizer.get("normalizer")))
        )
        values |= {"model": "llama", "scores": scores, "add_space_prefix": prefixed}
    else:
        name = name_of_steps(steps, whole_words=model.get("ignore_merges", False))
        values |= {"model": "gpt2", "pre": name, "merges": list(map(" ".join, merges))}
    values["add_bos_token"] = special.add_special_token.get("bos", False)
    for theirs, ours in _SPECIAL_KEYS.items():
        if theirs in special.special_token_ids:
            values[f"{ours}_token_id"] = special.special_token_ids[theirs]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    if template := _default_template(special.chat_template):
        metadata["tokenizer.chat_template"] = template.removeprefix("\N{BOM}")
    return metadata


def _vocabulary(tokenizer: Json, size: int) -> tuple[list[str], list[int]]:
    model = tokenizer["model"]
    entries = {id_: (token, TokenType.NORMAL) for token, id_ in model["vocab"].items()}
    for added in tokenizer.get("added_tokens", ()):
        token = added["content"]
        is_control = added.get("special") or re.fullmatch(r"<[|\uff5c].*[|\uff5c]>", token)
        entries[added["id"]] = token, TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    if max(entries, default=0) >= size:
        raise ValueError(f"the tokenizer has the id {max(entries)}, but vocab_size is {size}")
    tokens, types = [], []
    for id_ in range(size):
        token, type_ = entries.get(id_, (f"[PAD{id_}]", TokenType.UNUSED))
        if model.get("byte_fallback"):
            is_byte, unknown = re.fullmatch("<0x[0-9A-F]{2}>", token), model.get("unk_token")
            type_ = TokenType.BYTE if is_byte else TokenType.UNKNOWN if token == unknown else type_
        tokens.append(token)
        types.append(int(type_))
    return tokens, types


def _steps(stage: Json | None) -> Iterator[Json]:
    """Of a normalizer or a pre-tokenizer, which may be a sequence of others."""
    if stage and stage["type"] == "Sequence":
        for inner in stage.get("pretokenizers") or stage.get("normalizers") or ():
            yield from _steps(inner)
    elif stage:
        yield stage


def _default_template(templates: Any) -> Any:
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}.get("default")
    return templates
