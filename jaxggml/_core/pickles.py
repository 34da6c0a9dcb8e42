"""Keeps pickled weights loadable, wherever their classes live.

A pickle names the module of each class. New ones name `jaxggml` itself, and those of version 0.1.0
name two modules that have since moved.
"""

import sys

from jaxggml._core import array, qtype


def register(*classes: type) -> None:
    for own in classes:
        own.__module__ = "jaxggml"
    sys.modules.update({"jaxggml._array": array, "jaxggml._qtype": qtype})
