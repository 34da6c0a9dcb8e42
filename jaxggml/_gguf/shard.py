"""One file on disk: opened, parsed, and its tensors' sizes checked against their offsets."""

import mmap
import os
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from jaxggml._core.qtype import QType
from jaxggml._gguf.contents import Contents
from jaxggml._gguf.cursor import describe_truncation
from jaxggml._gguf.header import Header, parse_header
from jaxggml._gguf.layout import GGUFError, TensorInfo, round_up
from jaxggml._gguf.storage import StoredTensor

# Forks of ggml give these ids to formats of other sizes.
_REUSED_TYPE_IDS = (QType.Q2_0, QType.F8_E4M3)


@dataclass(frozen=True)
class Shard:
    path: str
    metadata: dict[str, Any]
    tensors: list[StoredTensor]


def open_shard(path: str, mapped: bool) -> Shard:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            raise GGUFError(f"{path}: the file is empty")
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        contents = Contents(path, file.fileno(), mapping if mapped else None)
    header = parse_header(mapping, path)
    problems = _find_problems(header, len(mapping))
    _check_complete(header, problems, len(mapping), path)
    tensors = [
        StoredTensor(info, contents, start, problems[info]) for info, start in header.starts.items()
    ]
    return Shard(path, header.metadata, tensors)


def _find_problems(header: Header, file_size: int) -> dict[TensorInfo, str | None]:
    next_start = dict(pairwise(sorted(set(header.starts.values()))))
    problems = {}
    for info, start in header.starts.items():
        room = next_start.get(start, file_size) - start
        problems[info] = info.type_problem or _size_problem(
            info, room, header.alignment, is_last=start not in next_start
        )
    return problems


def _size_problem(info: TensorInfo, room: int, alignment: int, *, is_last: bool) -> str | None:
    reused = info.type_id in _REUSED_TYPE_IDS
    # Something appended to the file is harmless, unless it may be part of a fork's larger blocks.
    may_have_spare_room = info.nbytes == 0 or (is_last and not reused)
    if info.nbytes <= room and (may_have_spare_room or room <= round_up(info.nbytes, alignment)):
        return None
    type_name = info.data_dtype.name if info.qtype is None else info.qtype.name
    hint = f"; forks of ggml use type id {info.type_id} for other formats" if reused else ""
    return (
        f"takes {info.nbytes:,} bytes as {type_name} of shape {info.shape}, "
        f"but the file's offsets give it {room:,}{hint}"
    )


def _check_complete(
    header: Header, problems: dict[TensorInfo, str | None], file_size: int, path: str
) -> None:
    # A fork's id 42 has smaller blocks than Q2_0, so its files only seem to end early.
    has_true_q2_0 = any(info.qtype is QType.Q2_0 and not problems[info] for info in problems)
    for info, start in header.starts.items():
        may_be_foreign = info.qtype is QType.Q2_0 and not has_true_q2_0
        end = start if info.type_problem or may_be_foreign else start + info.nbytes
        if end > file_size:
            cause = describe_truncation(f"tensor {info.name!r}", end, file_size)
            raise GGUFError(f"{path}: {cause}")
