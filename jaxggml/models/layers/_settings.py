"""Reading and checking the metadata under an architecture's name."""

import math
from typing import Any

import numpy as np

from jaxggml.models._metadata import Metadata, required


class Settings:
    """Gives keys by the rest of their names, and remembers which have not been read.

    Attributes:
        index: The layer whose entry is taken where a key has one for each, or None.
    """

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._prefix = f"{required(metadata, 'general.architecture')}."
        self._unread = {key for key in metadata if key.startswith(self._prefix)}
        self.index: int | None = None

    def key(self, name: str) -> str:
        """Its whole name, for an error's message."""
        return self._prefix + name

    def get(self, name: str, default: Any = None) -> Any:
        """Without a default, the key is required."""
        key = self.key(name)
        self._unread.discard(key)
        if default is None:
            return required(self._metadata, key)
        return self._metadata.get(key, default)

    def size(self, name: str, default: int | None = None) -> int:
        size = self.get(name, default)
        if np.ndim(size) == 1 and len(np.unique(size)) == 1:  # Some files repeat it for each layer.
            size = size[0]
        elif np.ndim(size) == 1 and self.index is not None:
            size = self.of_layer(name)
        if not isinstance(size, int | np.integer) or (size < 1 and size != default):
            raise self._error(name, "integer", size)
        return int(size)

    def number(self, name: str, default: float | None = None, may_be_zero: bool = False) -> float:
        """As in llama.cpp, a zero mostly asks for the default."""
        number = self.get(name, default)
        if isinstance(number, int | float | np.number):
            if 0 < number < math.inf or (may_be_zero and number == 0):
                return float(number)
            if number == 0 and default is not None:
                return default
        raise self._error(name, "number", number)

    def flag(self, name: str, default: bool) -> bool:
        if not isinstance(flag := self.get(name, default), bool | np.bool_):
            raise ValueError(f"{self.key(name)} must be true or false, not {flag!r}")
        return bool(flag)

    def of_layer(self, name: str) -> Any:
        """This layer's entry of a key that has one for each."""
        entries, blocks = self.get(name), self.get("block_count")
        if len(entries) != blocks:
            raise ValueError(f"{self.key(name)} has {len(entries)} entries for {blocks} layers")
        return entries[self.index]

    def expect(self, name: str, value: float | str, *equivalents: float | str) -> None:
        """If the file has the key, it must say what the decoder does, once or for each layer."""
        actual = self.get(name, value)
        entries = actual if isinstance(actual, list) else np.ravel(actual).tolist()
        if not all(np.isscalar(entry) and entry in (value, *equivalents) for entry in entries):
            raise ValueError(f"{self.key(name)} is {actual}, but the decoder needs {value}")

    def _error(self, name: str, kind: str, value: Any) -> ValueError:
        shown = repr(value) if isinstance(value, str) else value
        return ValueError(f"{self.key(name)} must be one positive {kind}, not {shown}")
