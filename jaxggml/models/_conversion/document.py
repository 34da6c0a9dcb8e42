"""A JSON object of a checkpoint, which remembers the keys that have not been read."""

from __future__ import annotations

import json
import math
import re
from collections.abc import ItemsView, Mapping
from pathlib import Path
from typing import Any, NoReturn

from jaxggml._files import mistaken_download


class Document:
    def __init__(self, name: str, values: Mapping[str, Any]) -> None:
        self._name, self._values, self._unread = name, {**values}, set(values.keys())

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> Document:
        data = b"{}" if optional and not path.exists() else path.read_bytes()
        try:
            values = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{path} is not JSON: {mistaken_download(data[:256]) or error}"
            ) from None
        if not isinstance(values, dict):
            raise ValueError(f"{path} does not hold a JSON object")
        return cls(path.name, values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise ValueError(f"{self._name} lacks {key!r}")
        return self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        return self._values.get(key, default)

    def defaults(self, **values: Any) -> None:
        """For the keys that it lacks."""
        self._values = values | self._values

    def items(self) -> ItemsView[str, Any]:
        return self._values.items()

    def within(self, key: str, default: Mapping[str, Any] | None = None) -> Document:
        return Document(f"{key} in {self._name}", self.get(key) or default or {})

    def positive(self, key: str, default: float | None = None) -> float:
        """GGUF's readers would take a zero for their own default."""
        value = self[key] if default is None else self.get(key, default)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            self.refuse(key, "not a positive number")
        return value

    def integer(self, key: str, default: int | None = None) -> int:
        """Null counts as the default, if there is one."""
        value = self[key] if default is None else self.get(key)
        if not isinstance(value := default if value is None else value, int):
            self.refuse(key, "not an integer")
        return value

    def expect(self, key: str, usual: Any, *equivalents: Any) -> None:
        if self.get(key, usual) not in (usual, *equivalents):
            self.refuse(key, f"not {usual!r}")

    def refuse(self, key: str, why: str) -> NoReturn:
        raise ValueError(
            f"unsupported setting in {self._name}: {key} is {self._values.get(key)!r:.80}, {why}"
        )

    def refuse_unread(self, harmless: str = "") -> None:
        """Of those that are left, a key must be empty or off, or match the pattern `harmless`."""
        for key in sorted(self._unread):
            if self._values[key] and not re.fullmatch(harmless, key, re.VERBOSE):
                self.refuse(key, "which may change the model's results; remove it if it does not")
