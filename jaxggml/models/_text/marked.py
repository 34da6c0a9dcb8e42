"""Strings that remember which of their characters may spell special tokens.

A chat template computes with the real text of a chat. Its own literals are `Marked`, and what users
wrote is a plain `str`. An operation that this file does not follow gives a plain `str` too, so a
gap here can turn markup into text, but never text into markup.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsIndex

from markupsafe import Markup

_HIDDEN = "\ud800"  # Valid text has no lone surrogate, so neither has a special token.


class Marked(str):
    """`markup` is the text with a stand-in for each character that must stay text."""

    __slots__ = ("_markup",)  # The sandbox keeps templates from names with an underscore.
    _markup: str

    def __new__(cls, text: str, markup: str | None = None) -> Marked:
        marked = super().__new__(cls, text)
        marked._markup = hidden(text) if markup is None else markup
        return marked

    def __str__(self) -> str:
        return self

    def __getitem__(self, key: SupportsIndex | slice) -> Marked:
        return Marked(super().__getitem__(key), self._markup[key])

    def __mod__(self, values: Any) -> str:
        if isinstance(values, Mapping):
            return super().__mod__(values)
        each = values if isinstance(values, tuple) else (values,)
        return mirrored(lambda text, *each: str.__mod__(text, each), self, *each)

    def lstrip(self, chars: str | None = None, /) -> Marked:
        return self[len(self) - len(super().lstrip(chars)) :]

    def rstrip(self, chars: str | None = None, /) -> Marked:
        return self[: len(super().rstrip(chars))]

    def strip(self, chars: str | None = None, /) -> Marked:
        return self.lstrip(chars).rstrip(chars)

    def removeprefix(self, prefix: str, /) -> Marked:
        return self[len(self) - len(super().removeprefix(prefix)) :]

    def removesuffix(self, suffix: str, /) -> Marked:
        return self[: len(super().removesuffix(suffix))]

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._located(super().split(sep, maxsplit), sep)

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._located(super().rsplit(sep, maxsplit), sep)

    def splitlines(self, keepends: bool = False) -> list[str]:
        return self._located(super().splitlines(keepends), None)

    def partition(self, sep: str, /) -> Any:
        return tuple(self._located(super().partition(sep), ""))

    def rpartition(self, sep: str, /) -> Any:
        return tuple(self._located(super().rpartition(sep), ""))

    def replace(self, old: str, new: str, count: SupportsIndex = -1, /) -> str:
        return joined(self.split(old, count), new) if old else super().replace(old, new, count)

    def join(self, parts: Iterable[str], /) -> Marked:
        return joined(parts, self)

    def capitalize(self) -> str:
        return mirrored(str.capitalize, self)

    def title(self) -> str:
        return mirrored(str.title, self)

    def lower(self) -> str:
        return mirrored(str.lower, self)

    def upper(self) -> str:
        return mirrored(str.upper, self)

    def _located(self, parts: Iterable[str], separator: str | None) -> list[str]:
        """`parts` follow each other here, with `separator` between them, or else white space."""
        located: list[str] = []
        start = 0
        for part in parts:
            start = self.index(part, start) if separator is None else start
            located.append(self[start : start + len(part)])
            start += len(part) + len(separator or "")
        return located


class Safe(Markup):
    """What Jinja's `safe` filter gives: a string that escapes HTML in whatever is added to it."""

    _marked: str | None = None  # Markup's own methods make copies without it.

    @classmethod
    def of(cls, value: Any) -> Safe:
        safe = cls(value)
        safe._marked = str(value)
        return safe

    def __str__(self) -> str:
        return str.__str__(self) if self._marked is None else self._marked


def added(left: str, right: str) -> str:
    if not isinstance(left, Markup) and not isinstance(right, Markup):
        return joined([left, right])

    def escaped(text: str) -> str:
        for char in "" if isinstance(text, Markup) else "&<>'\"":
            text = text.replace(char, str(Markup.escape(char)))
        return str(text)

    return Safe.of(joined(map(escaped, (left, right))))


def hidden(text: str) -> str:
    return _HIDDEN * len(text)


def as_markup(text: str) -> Marked:
    """Text of which any part may spell special tokens."""
    return Marked(text, text)


def markup_of(text: str) -> str:
    return text._markup if isinstance(text, Marked) else hidden(text)


def joined(parts: Iterable[str], separator: str = "") -> Marked:
    parts = list(parts)
    text = str.join(separator, parts)
    return Marked(text, str.join(markup_of(separator), map(markup_of, parts)))


def mirrored(function: Callable[..., str], /, *args: Any, **kwargs: Any) -> str:
    """Calls `function`, and again on the arguments' markup to learn that of the result.

    Where the hidden characters steered it, the two differ. So markup counts only where the text
    agrees with it.
    """
    text, values = function(*args, **kwargs), (*args, *kwargs.values())
    followed = all(isinstance(value, str | int | None) for value in values)
    if type(text) is not str or not followed or not any(isinstance(v, Marked) for v in values):
        return text

    def mirror(value: Any) -> Any:
        return markup_of(value) if isinstance(value, str) else value

    try:
        markup = function(*map(mirror, args), **{k: mirror(v) for k, v in kwargs.items()})
    except (LookupError, TypeError, ValueError):
        return text
    return Marked(text, markup) if isinstance(markup, str) and len(markup) == len(text) else text
