"""Metadata values, between the file's types and Python's.

A number is read as a plain `int` or `float` when saving that would give its type back, and as a
NumPy scalar otherwise. So the type travels with the value through any copy of the dict, and the
usual sizes and constants neither wrap around nor change the dtype of a JAX expression.
"""

import struct
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxggml._gguf.cursor import Cursor
from jaxggml._gguf.layout import MAX_NESTING

_STRING = 8
_ARRAY = 9
_DTYPES: dict[int, np.dtype[Any]] = {
    0: np.dtype(np.uint8),
    1: np.dtype(np.int8),
    2: np.dtype(np.uint16),
    3: np.dtype(np.int16),
    4: np.dtype(np.uint32),
    5: np.dtype(np.int32),
    6: np.dtype(np.float32),
    7: np.dtype(np.bool_),
    10: np.dtype(np.uint64),
    11: np.dtype(np.int64),
    12: np.dtype(np.float64),
}
_TYPE_IDS = {dtype: type_id for type_id, dtype in _DTYPES.items()}
# NumPy's dtype kinds that can hold strings.
_TEXT_KINDS = "UTO"
_ARRAY_HEAD = struct.Struct("<IQ")

# llama.cpp refuses a key of the wrong type, and configurations often spell 10000.0 as 10000.
_FLOAT_KEY_ENDINGS = (
    "_epsilon",
    "_scale",
    "_softcapping",
    ".attention.clamp_kqv",
    ".attention.max_alibi_bias",
    ".attention.scale",
    ".rope.freq_base",
    ".rope.freq_base_swa",
    ".rope.scaling.alpha",
    ".rope.scaling.attn_factor",
    ".rope.scaling.factor",
    ".rope.scaling.yarn_attn_factor",
    ".rope.scaling.yarn_beta_fast",
    ".rope.scaling.yarn_beta_slow",
    ".rope.scaling.yarn_ext_factor",
    ".rope.scaling.yarn_log_multiplier",
    ".sampling.min_p",
    ".sampling.mirostat_eta",
    ".sampling.mirostat_tau",
    ".sampling.penalty_repeat",
    ".sampling.temp",
    ".sampling.top_p",
    ".sampling.xtc_probability",
    ".sampling.xtc_threshold",
    ".swiglu_clamp_exp",
    ".swiglu_clamp_shexp",
    "tokenizer.ggml.scores",
)
_SIGNED_KEY_ENDINGS = (".sampling.mirostat", ".sampling.penalty_last_n", ".sampling.top_k")


class _NoArrays(list[Any]):
    """An empty array of arrays, where `[]` would be saved as an empty array of strings."""


def read_value(cursor: Cursor, key: str) -> Any:
    """Reads a type id and the value that follows it."""
    what = f"key {key!r}"
    type_id = cursor.uint32(what)
    if type_id == _STRING:
        return cursor.string(what)
    if type_id == _ARRAY:
        return _read_array(cursor, what, depth=1)
    number = _read_numbers(cursor, type_id, 1, what)[0]
    plain = number.item()
    return plain if _dtype_of_plain(key, [plain], in_array=False) == number.dtype else number


def _read_array(cursor: Cursor, what: str, depth: int) -> list[Any] | NDArray[Any]:
    if depth > MAX_NESTING:
        raise cursor.error(f"{what} nests arrays deeper than the limit of {MAX_NESTING}")
    type_id, count = _ARRAY_HEAD.unpack(cursor.take(_ARRAY_HEAD.size, what))
    if type_id == _STRING:
        return cursor.strings(count, what)
    if type_id == _ARRAY:
        cursor.expect_entries(count, _ARRAY_HEAD.size, what)
        return [_read_array(cursor, what, depth + 1) for _ in range(count)] or _NoArrays()
    return _read_numbers(cursor, type_id, count, what)


def _read_numbers(cursor: Cursor, type_id: int, count: int, what: str) -> NDArray[Any]:
    if type_id not in _DTYPES:
        raise cursor.error(f"{what} has the unknown value type {type_id}")
    dtype = _DTYPES[type_id]
    return np.frombuffer(cursor.take(count * dtype.itemsize, what), dtype).copy()


def pack_string(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(encoded)) + encoded


def pack_value(key: str, value: Any) -> bytes:
    """The type id and the bytes of a value."""
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + pack_string(value)
    if _is_array(value):
        return struct.pack("<I", _ARRAY) + _pack_array(key, value, depth=1)
    number = _as_numbers(key, [value], in_array=False)
    return struct.pack("<I", _type_id(key, number)) + number.tobytes()


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim > 0
    return isinstance(value, list | tuple | bytes)


def _pack_array(key: str, items: Any, depth: int) -> bytes:
    if depth > MAX_NESTING:
        raise ValueError(f"save_gguf: key {key!r} nests deeper than the limit of {MAX_NESTING}")
    if isinstance(items, bytes):
        items = np.frombuffer(items, np.uint8)
    if isinstance(items, jax.Array):
        items = np.asarray(items)
    if isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype.kind not in _TEXT_KINDS:
        type_id, body = _type_id(key, items), items.tobytes()
    elif all(isinstance(item, str) for item in items) and not isinstance(items, _NoArrays):
        type_id, body = _STRING, b"".join(map(pack_string, items))
    elif all(map(_is_array, items)):
        type_id, body = _ARRAY, b"".join(_pack_array(key, item, depth + 1) for item in items)
    else:
        numbers = _as_numbers(key, list(items), in_array=True)
        type_id, body = _type_id(key, numbers), numbers.tobytes()
    return _ARRAY_HEAD.pack(type_id, len(items)) + body


def _as_numbers(key: str, items: list[Any], *, in_array: bool) -> NDArray[Any]:
    """Numbers that have a dtype keep it, and plain ones get the one that llama.cpp expects."""
    kinds = set(map(type, items))
    if all(issubclass(kind, np.generic | np.ndarray | jax.Array) for kind in kinds):
        if len({(item.dtype, item.shape) for item in items}) == 1:
            return np.array(items)
    elif all(issubclass(kind, int | float | np.integer | np.floating) for kind in kinds):
        try:
            with np.errstate(over="raise"):
                return np.array(items, _dtype_of_plain(key, items, in_array=in_array))
        except (FloatingPointError, OverflowError) as error:
            raise ValueError(f"save_gguf: key {key!r} is out of range for its type") from error
    raise TypeError(
        f"save_gguf: key {key!r} holds {', '.join(sorted(kind.__name__ for kind in kinds))}; "
        "a value must be a string, a number, a bool, or an array of one of these or of arrays"
    )


def _dtype_of_plain(key: str, items: list[Any], *, in_array: bool) -> type[np.generic]:
    if all(isinstance(item, bool) for item in items):
        return np.bool_
    if key.endswith(_FLOAT_KEY_ENDINGS) or any(isinstance(x, float | np.floating) for x in items):
        return np.float32
    low, high = min(items), max(items)
    if low < 0 or in_array or key.endswith(_SIGNED_KEY_ENDINGS):
        if low >= -(2**31) and high < 2**31:
            return np.int32
        return np.int64 if high < 2**63 else np.uint64
    return np.uint32 if high < 2**32 else np.uint64


def _type_id(key: str, numbers: NDArray[Any]) -> int:
    if numbers.dtype not in _TYPE_IDS:
        raise TypeError(f"save_gguf: key {key!r} has dtype {numbers.dtype}, which GGUF lacks")
    return _TYPE_IDS[numbers.dtype]
