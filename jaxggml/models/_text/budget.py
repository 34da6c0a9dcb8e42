"""The time and the text that one run of a chat template may take.

A template is a program from a downloaded file. Each operation that can make much from little is
charged before it runs, because a single one could otherwise fill the memory.
"""

import contextlib
import re
import time
from collections.abc import ItemsView, Iterator, KeysView, Mapping, Sized, ValuesView
from contextvars import ContextVar
from typing import Any

from jinja2 import TemplateError
from jinja2.utils import Namespace

SECONDS, SECONDS_PER_MESSAGE, SECONDS_PER_CHARACTER = 2, 0.02, 1e-6
CHARACTERS, CHARACTERS_PER_CHARACTER = 2**24, 32
_ITEM_CHARACTERS = 8  # What an entry of a list or a mapping counts as, beside its contents.
_MOST_INTEGER_BITS = 2**14

_PADDING = {"center", "ljust", "rjust", "zfill"}
# These may repeat an argument, or pad to it, for each character of their subject.
_STRETCHING = {
    "batch",
    "expandtabs",
    "indent",
    "slice",
    "to_bytes",
    "tojson",
    "translate",
    "wordwrap",
}
# The options of each field in a format string: with a percent sign, and with braces.
_FIELDS = {
    "%": re.compile(r"%(?:\([^)]*\))?([-+ #.*\d]*)"),
    "{": re.compile(r"\{[^{}:]*(?::([^}]*))?"),
}


class Budget:
    def __init__(self, messages: int, characters: int) -> None:
        self._seconds = (
            SECONDS + SECONDS_PER_MESSAGE * messages + SECONDS_PER_CHARACTER * characters
        )
        # This thread's own time, so that a busy machine fails no chat.
        self._deadline = time.thread_time() + self._seconds
        self._characters = self.room = CHARACTERS + CHARACTERS_PER_CHARACTER * characters

    def charge(self, characters: int) -> None:
        self.room -= characters
        if self.room < 0:
            raise TemplateError(f"it makes more than its limit of {self._characters:,} characters")
        if time.thread_time() > self._deadline:
            raise TemplateError(f"it runs longer than its limit of {self._seconds:.1f} seconds")


_current: ContextVar[Budget] = ContextVar("budget")


@contextlib.contextmanager
def limited(messages: Sized, variables: Mapping[str, Any]) -> Iterator[None]:
    characters = sum(_sizes([messages, variables]))
    token = _current.set(Budget(len(messages), characters))
    try:
        yield
    finally:
        _current.reset(token)


def charge(characters: int = 0) -> None:
    _current.get().charge(characters)


def size_of(value: Any) -> int:
    """About the length of `str(value)`. Shared parts count each time, up to what is left."""
    if isinstance(value, str):
        return len(value)
    total, room = 0, _current.get().room
    for size in _sizes([value]):
        if (total := total + size) > room:
            break
    return total


def _sizes(pending: list[Any]) -> Iterator[int]:
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield len(value)
            continue
        if isinstance(value, Namespace):
            value = object.__getattribute__(value, "_Namespace__attrs")
        before = len(pending)
        if isinstance(value, Mapping):
            pending += [*value.keys(), *value.values()]
        elif isinstance(value, list | tuple | ItemsView | KeysView | ValuesView):
            pending += value
        digits = value.bit_length() // 3 if isinstance(value, int) else 0
        yield digits + _ITEM_CHARACTERS * (len(pending) - before)


def of_operator(operator: str, left: Any, right: Any) -> int:
    """What `left operator right` adds to the larger of its operands."""
    if isinstance(left, int) and isinstance(right, int):
        bits = {"*": left.bit_length() + right.bit_length(), "**": left.bit_length() * right}
        if bits.get(operator, 0) > _MOST_INTEGER_BITS:
            raise TemplateError(f"it makes a number of more than {_MOST_INTEGER_BITS:,} bits")
    elif operator == "*":
        items, count = (right, left) if isinstance(left, int) else (left, right)
        return size_of(items) * max(count, 0) if isinstance(count, int) else 0
    elif operator == "%" and isinstance(left, str):
        return of_format("%", left, right)
    elif operator == "+" and isinstance(left, Sized) and isinstance(right, Sized):
        # Many templates add each message to all that came before, which must not count again.
        return size_of(min(left, right, key=len))
    return 0


def of_format(style: str, text: str, values: Any) -> int:
    fields = _FIELDS[style].findall(text)
    if any("*" in options or "{" in options for options in fields):
        raise TemplateError("it takes the width of a field from an argument")
    widths = (int(digits) for options in fields for digits in re.findall(r"\d+", options))
    return len(text) + len(fields) * size_of(values) + sum(widths)


def of_call(name: str, subject: Any, arguments: list[Any]) -> int:
    """At most about what a filter, or a method of a string, makes of its subject."""
    size = size_of(subject)
    largest = max((abs(a) if isinstance(a, int) else size_of(a) for a in arguments), default=0)
    if name in _PADDING:
        return size + largest
    if name == "round":
        return of_operator("**", 10, largest)
    if name == "indent" and isinstance(subject, str):
        return size + (len(subject.splitlines()) + 1) * largest
    if name in _STRETCHING:
        return (size + 1) * (largest + 1) * (size_of(arguments) if name == "batch" else 1)
    if name == "replace" and arguments:
        are_texts = isinstance(subject, str) and isinstance(arguments[0], str)
        return size + (subject.count(arguments[0]) if are_texts else size) * largest
    if name == "join" and isinstance(subject, Sized):
        return size + len(subject) * largest
    if name == "format" and isinstance(subject, str):
        return of_format("%", subject, arguments)
    return size + size_of(arguments)
