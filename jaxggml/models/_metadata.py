"""Reading GGUF metadata that a model cannot do without."""

from collections.abc import Mapping
from typing import Any

Metadata = Mapping[str, Any]


def required(metadata: Metadata, key: str) -> Any:
    if key not in metadata:
        raise ValueError(f"the model file has no {key}")
    return metadata[key]
