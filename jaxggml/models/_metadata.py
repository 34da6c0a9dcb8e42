"""Errors for what a GGUF file lacks, and for what it has too much of."""

from collections.abc import Collection, Mapping
from typing import Any

Metadata = Mapping[str, Any]


def required(metadata: Metadata, key: str) -> Any:
    if key not in metadata:
        raise ValueError(f"the model file has no {key}")
    return metadata[key]


def has_tokenizer(metadata: Metadata) -> bool:
    return required(metadata, "tokenizer.ggml.model") not in ("none", "no_vocab")


def refuse_unused(kind: str, names: Collection[str]) -> None:
    if names:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise ValueError(f"the decoder has no use for the {kind} {min(names)}{others}")
