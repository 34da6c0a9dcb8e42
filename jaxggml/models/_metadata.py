"""Looking up metadata, with errors for what a GGUF file lacks or has too much of."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

Metadata = Mapping[str, Any]


def required(metadata: Metadata, key: str) -> Any:
    if key not in metadata:
        raise ValueError(f"the model file has no {key}")
    return metadata[key]


def has_tokenizer(metadata: Metadata) -> bool:
    return required(metadata, "tokenizer.ggml.model") not in ("none", "no_vocab")


def token_ids(metadata: Metadata, key: str, vocabulary: int) -> tuple[int, ...]:
    """The distinct ids under a key, if any. Converters write -1 for a token that a model lacks."""
    value = metadata.get(key, ())
    if isinstance(value, list) and not all(map(np.isscalar, value)):
        raise ValueError(f"{key} must hold token ids, not arrays")
    ids = np.ravel(value)
    if ids.size and ids.dtype.kind not in "iu":
        raise ValueError(f"{key} must hold token ids, not {value!r:.60}")
    return tuple(sorted({i for i in ids.tolist() if 0 <= i < vocabulary}))


def refuse_unused(kind: str, names: Collection[str]) -> None:
    if names:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise ValueError(f"the decoder has no use for the {kind} {min(names)}{others}")
