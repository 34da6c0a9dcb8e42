"""Models that are split over several files."""

import os
import re
from typing import Any

from jaxggml._gguf.header import is_integer
from jaxggml._gguf.layout import GGUFError
from jaxggml._gguf.shard import Shard, open_shard
from jaxggml._gguf.storage import StoredTensor

SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")

_SHARD_PATH = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.DOTALL)


def shard_paths(path: str) -> list[str]:
    """All the files of the model that `path` belongs to, going by its name."""
    match = _SHARD_PATH.fullmatch(path)
    if match is None or not (count := int(match["count"])):
        return [path]
    return [f"{match['stem']}-{i + 1:05}-of-{count:05}.gguf" for i in range(count)]


def under_shard_name(path: str) -> str:
    """Follows links from an existing file to the first name that is a shard's, or to their end.

    Following them all would pass that name in the Hub's cache, where it is a link to a hash.
    """
    while not _SHARD_PATH.fullmatch(path) and os.path.islink(path):
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return path


def open_model(path: str, mapped: bool = False) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """The metadata and the tensors of the whole model that this file belongs to."""
    given = open_shard(path, mapped)
    count = _split_number(given, "split.count") or 1
    shards = [given] if count == 1 else _open_all_shards(given, count, mapped)

    tensors: dict[str, StoredTensor] = {}
    for shard in shards:
        for tensor in shard.tensors:
            if tensor.info.name in tensors:
                raise tensor.error(f"is also in {tensors[tensor.info.name].file.path}")
            tensors[tensor.info.name] = tensor
    promised = _split_number(shards[0], "split.tensors.count")
    if count > 1 and promised not in (None, len(tensors)):
        raise GGUFError(
            f"{path}: the model has {promised} tensors, but its shards hold {len(tensors)}"
        )
    return shards[0].metadata, tensors


def _open_all_shards(given: Shard, count: int, mapped: bool) -> list[Shard]:
    own = under_shard_name(given.path)
    paths = shard_paths(own)
    if len(paths) != count:
        raise GGUFError(
            f"{given.path}: this is one of {count} shards, and the others cannot be found "
            f"unless all are named like STEM-00001-of-{count:05}.gguf"
        )
    shards = []
    for index, path in enumerate(paths):
        try:
            shard = given if path == own else open_shard(path, mapped)
        except FileNotFoundError:
            raise GGUFError(f"{given.path}: the shard {path} is missing") from None
        found = _split_number(shard, "split.no"), _split_number(shard, "split.count")
        if found != (index, count):
            raise GGUFError(
                f"{path}: this is not shard {index + 1} of {count}: "
                f"its split.no is {found[0]} and its split.count is {found[1]}"
            )
        shards.append(shard)
    return shards


def _split_number(shard: Shard, key: str) -> int | None:
    value = shard.metadata.get(key)
    if value is None:
        return None
    if not is_integer(value) or value < 0:
        raise GGUFError(f"{shard.path}: {key} must be a whole number, not {value!r}")
    return int(value)
