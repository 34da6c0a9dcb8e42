"""The safetensors files of a checkpoint."""

from __future__ import annotations

from pathlib import Path

from jaxggml.models._conversion.document import Document
from jaxggml.models._conversion.safetensors_file import tensors_of
from jaxggml.models._conversion.stored import Stored

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def stored_tensors(path: Path, configured: str | None) -> dict[str, Stored]:
    """`path` is a folder or one of its files. config.json may have `configured` a file or index."""
    stored: dict[str, Stored] = {}
    for file in _files(path, configured):
        for name, tensor in tensors_of(file).items():
            if stored.setdefault(name, tensor) is not tensor:
                raise ValueError(f"{file} has the tensor {name}, and so has another shard")
    return stored


def _files(path: Path, configured: str | None) -> list[Path]:
    if not path.is_dir():
        index = path.with_name(_INDEX)
        return shards if index.exists() and path in (shards := _listed(index)) else [path]
    # As in transformers, a single file is newer than any shards beside it.
    for name in [configured] if configured else (_SINGLE, _INDEX):
        if (path / name).exists():
            return _listed(path / name) if name.endswith(".json") else [path / name]
    raise ValueError(f"{path} has no {configured or f'{_SINGLE} and no {_INDEX}'}")


def _listed(index: Path) -> list[Path]:
    return sorted({index.parent / name for name in Document.read(index)["weight_map"].values()})
