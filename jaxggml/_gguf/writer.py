"""`save_gguf`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from jaxggml._gguf.header import (
    ALIGNMENT_KEY,
    DEFAULT_ALIGNMENT,
    is_integer,
    pack_header,
    parse_header,
)
from jaxggml._gguf.layout import GGUFError, round_up
from jaxggml._gguf.reader import GGUFFile
from jaxggml._gguf.replacing import replacing
from jaxggml._gguf.shard import open_shard
from jaxggml._gguf.sources import ArraySource, FileSource, Source
from jaxggml._gguf.splits import SPLIT_KEYS


def save_gguf(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes one GGUF file, a tensor at a time.

    The file appears whole or not at all, and may replace the one that `tensors` come from.

    Args:
        path: Where to write.
        tensors: `QuantizedArray`s and JAX or NumPy arrays by name, or a `GGUFFile`. The scale of
            a quantized `X.weight` is written as `X.scale`.
        metadata: Strings, numbers, bools and arrays of them by key. NumPy values keep their
            dtypes, and plain ones get the types that llama.cpp expects. Defaults to a
            `GGUFFile`'s own metadata, and otherwise to none, unless `path` has some to lose.

    Raises:
        TypeError: A tensor or a value has a type that GGUF lacks.
        ValueError: GGUF cannot hold a name, shape, scale or value.
    """
    if metadata is None and not isinstance(tensors, GGUFFile) and _has_metadata(path):
        raise ValueError(
            f"save_gguf: this would lose the metadata of {os.fsdecode(path)}; pass that file's "
            "metadata to keep it, or metadata={} to drop it"
        )
    inherited = tensors.metadata if isinstance(tensors, GGUFFile) else {}
    source = FileSource(tensors) if isinstance(tensors, GGUFFile) else ArraySource(tensors)
    write_gguf(path, source, inherited if metadata is None else metadata, inherited)


def write_gguf(
    path: str | os.PathLike[str],
    source: Source,
    metadata: Mapping[str, Any],
    inherited: Mapping[str, Any] | None = None,
) -> None:
    """`inherited` is the metadata of the file that is being copied, if one is."""
    metadata = _checked_metadata(metadata)
    alignment = _checked_alignment(metadata, inherited or {})
    header = pack_header(metadata, source.infos, alignment)
    # Holds the header to the reader's limits, so that we never write what we would refuse.
    parse_header(header, os.fsdecode(path))

    with replacing(Path(path)) as file:
        file.write(header)
        _pad(file, alignment)
        for chunks in source.contents():
            file.writelines(chunk.data for chunk in chunks)
            _pad(file, alignment)


def _has_metadata(path: str | os.PathLike[str]) -> bool:
    try:
        return os.path.isfile(path) and bool(open_shard(os.fsdecode(path), mapped=False).metadata)
    except GGUFError:
        return False


def _checked_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    for key in metadata:
        if not isinstance(key, str):
            raise TypeError(f"save_gguf: a metadata key must be a string, not {key!r}")
        if not key:
            raise ValueError("save_gguf: a metadata key must not be empty")
    # The result is one file; these keys would send its readers looking for more.
    return {key: value for key, value in metadata.items() if key not in SPLIT_KEYS}


def _checked_alignment(metadata: Mapping[str, Any], inherited: Mapping[str, Any]) -> int:
    """ggml wants a power of two, but a file that is being copied may keep what it had."""
    alignment = metadata.get(ALIGNMENT_KEY, DEFAULT_ALIGNMENT)
    in_range = is_integer(alignment) and 0 < alignment < 2**32
    if in_range and (int(alignment).bit_count() == 1 or alignment == inherited.get(ALIGNMENT_KEY)):
        return int(alignment)
    raise ValueError(f"save_gguf: {ALIGNMENT_KEY} must be a power of two, not {alignment!r}")


def _pad(file: BinaryIO, alignment: int) -> None:
    file.write(bytes(round_up(file.tell(), alignment) - file.tell()))
