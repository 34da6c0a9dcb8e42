"""Show the metadata and the tensor types of any GGUF file."""

import argparse
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gguf
import numpy as np

from jaxggml import QType
from jaxggml._cli import loading, options, output
from jaxggml._gguf.splits import open_model
from jaxggml._gguf.storage import StoredTensor

_TYPE_NAMES = {int(kind): kind.name for kind in (*gguf.GGMLQuantizationType, *QType)}
_SHOWN_CHARACTERS = 60
_SHOWN_ITEMS = 4


class _Tensor(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]
    bytes: int | None  # None if there is a problem.
    problem: str | None


class _Total(NamedTuple):
    tensors: int
    values: int
    bytes: int | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tensors", action="store_true", help="also list every tensor")
    options.add_model(parser)


def run(args: argparse.Namespace) -> None:
    # `open_gguf` would have to load a tensor to tell its type, and fails on an unknown one.
    metadata, stored = open_model(str(loading.model_path(args)))
    tensors = [_describe(tensor) for tensor in stored.values()]
    names = sorted({tensor.type for tensor in tensors})
    types = {name: _total([t for t in tensors if t.type == name]) for name in names}
    if args.json:
        output.write_json(
            {
                "metadata": {key: _plain(value) for key, value in metadata.items()},
                "types": {name: total._asdict() for name, total in types.items()},
                "tensors": [tensor._asdict() for tensor in tensors],
            }
        )
        return

    output.write_table([(_escape(key), _brief(value)) for key, value in metadata.items()])
    if args.tensors:
        rows = [(_escape(t.name), t.type, str(t.shape), _count(t.bytes)) for t in tensors]
        output.write("\n")
        output.write_table([("tensor", "type", "shape", "bytes"), *rows], numeric=[3])
    totals = [_row(name, total) for name, total in (types | {"all": _total(tensors)}).items()]
    output.write("\n")
    output.write_table([("type", *_Total._fields, "bits/value"), *totals], numeric=range(1, 5))
    for tensor in tensors:
        if tensor.problem:
            output.write(f"unreadable: {_escape(tensor.name)} {tensor.problem}\n")


def _describe(tensor: StoredTensor) -> _Tensor:
    info, problem = tensor.info, tensor.problem
    type_name = _TYPE_NAMES.get(info.type_id, f"id {info.type_id}")
    return _Tensor(info.name, type_name, info.shape, None if problem else info.nbytes, problem)


def _total(tensors: Sequence[_Tensor]) -> _Total:
    sizes = [tensor.bytes for tensor in tensors if tensor.bytes is not None]
    values = sum(math.prod(tensor.shape) for tensor in tensors)
    return _Total(len(tensors), values, sum(sizes) if len(sizes) == len(tensors) else None)


def _row(name: str, total: _Total) -> tuple[str, ...]:
    bits = f"{8 * total.bytes / total.values:.2f}" if total.bytes else "?"
    return (name, *map(_count, total), bits)


def _count(number: int | None) -> str:
    return "?" if number is None else f"{number:,}"


def _escape(name: str) -> str:
    """Keeps a file's control characters from the terminal."""
    return repr(name)[1:-1]


def _brief(value: Any) -> str:
    if isinstance(value, list | np.ndarray):
        items = ", ".join(map(_brief, value[:_SHOWN_ITEMS]))
        return (
            f"[{items}, ...] ({len(value):,} items)" if len(value) > _SHOWN_ITEMS else f"[{items}]"
        )
    if isinstance(value, str):
        rest = f"... ({len(value):,} characters)" if len(value) > _SHOWN_CHARACTERS else ""
        return repr(value[:_SHOWN_CHARACTERS]) + rest
    # A plain float is the file's float32, whose shortest spelling differs from a double's.
    return str(np.float32(value) if type(value) is float else value)


def _plain(value: Any) -> Any:
    """The value in JSON's types, which spell no infinity or NaN."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
