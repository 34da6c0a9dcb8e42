"""Encodes steps as the attributes of an FFI call. ffi/plan/reader.h describes the format."""

from __future__ import annotations

import enum
import functools
import typing
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxggml._core import symbolic
from jaxggml._core.fields import Kind
from jaxggml._core.plan.steps import Step, View

# An array's type is sent as its position here.
ELEMENT_TYPES = [
    jnp.dtype(name)
    for name in ("bool", "uint8", "int32", "float32", "float16", "bfloat16", "float8_e4m3fn")
]
# In place of a rank: the array is a whole buffer, whose shape only XLA will know.
_SHAPE_OF_BUFFER = -1

Attribute = int | float | str


@functools.cache
def native_attributes(declaration: Any) -> dict[tuple[str, ...], Any]:
    """The path and type of each attribute that kernels get: `int`, `float`, `bool` or `tuple`.

    Enums count as integers, and a named tuple as its fields. Types and shapes are left out, since
    the arrays have them. A declaration can have one tuple of integers.
    """

    def flatten(path: tuple[str, ...], hint: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
        if hasattr(hint, "_fields"):
            for name, inner in typing.get_type_hints(hint).items():
                yield from flatten((*path, name), inner)
        elif hint in (int, float, bool):
            yield path, hint
        elif hint == tuple[int, ...]:
            yield path, tuple
        elif isinstance(hint, enum.EnumType):
            yield path, int

    hints = typing.get_type_hints(declaration)
    return dict(pair for name in declaration.attributes for pair in flatten((name,), hints[name]))


def attributes_of(step: Step) -> dict[str, Attribute]:
    call = step.call
    attributes: dict[str, Attribute] = {"name": call.name}
    for path, kind in native_attributes(call.__class__).items():
        if kind is not tuple:
            value = functools.reduce(getattr, path, call)
            attributes["_".join(path)] = float(value) if kind is float else int(value)
    for name, declared, value in call.given():
        if declared.kind is Kind.BLOCKS:
            attributes[f"{name}_type"] = int(value.format)
    for name, result in call.results.items():
        if result.kind is Kind.BLOCKS and not result.updates:
            attributes[f"{name}_type"] = int(getattr(call, result.dtype))
    return attributes | {f"{name}_at": i for i, name in enumerate(_arrays_of(step))}


def layouts_of(step: Step, place_of: Callable[[View], tuple[int, int]]) -> list[int]:
    arrays = _arrays_of(step).values()
    words = [len(arrays)]
    for view in arrays:
        words += [*place_of(view), ELEMENT_TYPES.index(view.dtype)]
        is_known = not any(map(symbolic.is_symbolic, view.shape))
        words += [len(view.shape), *view.shape] if is_known else [_SHAPE_OF_BUFFER]
    lists = [path for path, kind in native_attributes(step.call.__class__).items() if kind is tuple]
    own = [word for path in lists for word in functools.reduce(getattr, path, step.call)]
    return [*words, len(own), *own]


def for_xla(value: Attribute) -> Any:
    if isinstance(value, str):
        return value
    return np.float32(value) if isinstance(value, float) else np.int64(value)


def _arrays_of(step: Step) -> dict[str, View]:
    return dict(step.named_operands()) | step.named_results
