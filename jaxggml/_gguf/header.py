"""A file's header: the metadata, then the table of tensors."""

import math
import mmap
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxggml._files import mistaken_download
from jaxggml._gguf.cursor import Cursor
from jaxggml._gguf.layout import MAX_DIMENSIONS, TensorInfo, round_up
from jaxggml._gguf.metadata import pack_string, pack_value, read_value

ALIGNMENT_KEY = "general.alignment"
DEFAULT_ALIGNMENT = 32

_MAGIC = b"GGUF"
_LEAST_KEY_BYTES = 13
_LEAST_TENSOR_BYTES = 24
# Eight-byte values must stay countable in 63 bits, even when another dimension is zero.
_MAX_VALUES = 2**59


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    # Each tensor's first byte, counted from the start of the file.
    starts: dict[TensorInfo, int]
    alignment: int


def parse_header(buffer: mmap.mmap | bytes, path: str) -> Header:
    cursor = Cursor(buffer, path)
    if not _MAGIC.startswith(cursor.take(min(len(_MAGIC), len(buffer)), "the magic number")):
        raise cursor.error(f"not a GGUF file: {_identify(buffer[:256])}")
    _check_version(cursor)
    tensor_count = cursor.uint64("the tensor count")
    key_count = cursor.uint64("the key count")
    cursor.expect_entries(tensor_count, _LEAST_TENSOR_BYTES, "the table of tensors")
    cursor.expect_entries(key_count, _LEAST_KEY_BYTES, "the metadata")

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.string("a key's name")
        if key in metadata:
            raise cursor.error(f"key {key!r} appears twice")
        metadata[key] = read_value(cursor, key)

    alignment = metadata.get(ALIGNMENT_KEY, DEFAULT_ALIGNMENT)
    if not is_integer(alignment) or alignment <= 0:
        raise cursor.error(f"{ALIGNMENT_KEY} must be a positive integer, not {alignment!r}")
    alignment = int(alignment)

    table: dict[str, tuple[TensorInfo, int]] = {}
    for _ in range(tensor_count):
        info, offset = _read_tensor_entry(cursor, alignment)
        if info.name in table:
            raise cursor.error(f"tensor {info.name!r} appears twice")
        table[info.name] = info, offset
    data_start = round_up(cursor.position, alignment)
    starts = {info: data_start + offset for info, offset in table.values()}
    return Header(metadata, starts, alignment)


def pack_header(metadata: Mapping[str, Any], infos: Sequence[TensorInfo], alignment: int) -> bytes:
    """The header, unpadded, of a file that holds these tensors back to back."""
    parts = [_MAGIC, struct.pack("<IQQ", 3, len(infos), len(metadata))]
    for key, value in metadata.items():
        parts += [pack_string(key), pack_value(key, value)]
    offset = 0
    for info in infos:
        rank = len(info.shape)
        entry = struct.pack(f"<I{rank}QIQ", rank, *reversed(info.shape), info.type_id, offset)
        parts += [pack_string(info.name), entry]
        offset += round_up(info.nbytes, alignment)
    return b"".join(parts)


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _identify(start: bytes) -> str:
    """Says what a file that is not GGUF is, from its first bytes."""
    if mistake := mistaken_download(start):
        return mistake
    if start[4:9] == b"\0\0\0\0{":
        return "it is a safetensors file, which has to be converted first"
    if start.startswith(b"PK\x03\x04"):
        return "it is a ZIP archive, such as a PyTorch checkpoint"
    if start.startswith((b"lmgg", b"fmgg", b"tjgg")):
        return "it is in the GGML format that GGUF replaced"
    return f"it starts with {start[:8]!r}"


def _check_version(cursor: Cursor) -> None:
    version = cursor.uint32("the version")
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise cursor.error("the file is big-endian; only little-endian GGUF is supported")
    if version not in (2, 3):
        raise cursor.error(f"GGUF version {version} is not supported, only versions 2 and 3")


def _read_tensor_entry(cursor: Cursor, alignment: int) -> tuple[TensorInfo, int]:
    name = cursor.string("a tensor's name")
    what = f"tensor {name!r}"
    rank = cursor.uint32(what)
    if rank > MAX_DIMENSIONS:
        raise cursor.error(f"{what} has {rank} dimensions, past the limit of {MAX_DIMENSIONS}")
    shape = tuple(reversed([cursor.uint64(what) for _ in range(rank)]))
    if math.prod(max(size, 1) for size in shape) > _MAX_VALUES:
        raise cursor.error(f"{what} has the impossible shape {shape}")
    type_id = cursor.uint32(what)
    offset = cursor.uint64(what)
    if offset % alignment:
        raise cursor.error(f"{what} has offset {offset}, off the file's alignment of {alignment}")
    return TensorInfo(name, type_id, shape), offset
