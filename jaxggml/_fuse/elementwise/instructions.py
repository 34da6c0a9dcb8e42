"""Which primitives the elementwise step takes, and the instructions that each becomes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np

from jaxggml._core.stack import DType, is_kernel_float
from jaxggml._fuse.program import Equation
from jaxggml._ops.elementwise.operation import Reduction

# These only move elements, so they change an index and need no instruction.
LAYOUTS = ("slice", "broadcast_in_dim", "transpose", "rev", "concatenate")
REDUCTIONS = {"reduce_sum": Reduction.SUM, "reduce_max": Reduction.MAX}

_SAME_NAME = (
    "add sub mul neg div max min pow abs floor ceil sqrt rsqrt exp expm1 log log1p logistic"
)
_ON_FLOATS = {name: name.upper() for name in f"{_SAME_NAME} tanh erf erfc sin cos".split()}
_ON_FLOATS |= {"add_any": "ADD", "lt": "LESS", "le": "LESS_EQUAL", "eq": "EQUAL"}
_ON_BOOLS = {"and": "AND", "or": "OR", "xor": "XOR", "eq": "INT_EQUAL"}
_ON_INTS = _ON_BOOLS | {
    n: f"INT_{_ON_FLOATS[n]}" for n in ("add", "sub", "mul", "max", "min", "lt", "le")
}
_MIRRORED = {"gt": "lt", "ge": "le"}
_MOST_POWER = 8


class Assembler(Protocol):
    """Its values are registers."""

    def emit(self, opcode: str, *operands: Any, dtype: DType | None = None) -> Any:
        """With a `dtype`, a float result is rounded to it."""

    def constant(self, number: Any, dtype: Any) -> Any: ...


def has_registers_for(dtype: DType) -> bool:
    return dtype in (jnp.int32, jnp.bool_) or is_kernel_float(dtype)


def is_supported(node: Equation) -> bool:
    arrays = [*node.operands, *node.results]
    if not node.operands or not all(has_registers_for(x.dtype) and x.size for x in arrays):
        return False
    if node.name in REDUCTIONS:
        (x,) = node.operands
        return is_kernel_float(x.dtype) and tuple(node.params["axes"]) == (len(x.shape) - 1,)
    return node.name in LAYOUTS or _translation(node) is not None


def is_arithmetic(name: str) -> bool:
    """Whether a primitive computes each element from those at the same place in its operands."""
    others = "ne not square integer_pow clamp select_n is_finite convert_element_type"
    return name in (*_ON_FLOATS, *_ON_INTS, *_MIRRORED, *others.split())


def translate(node: Equation, assembler: Assembler, operands: list[Any]) -> Any:
    translation = _translation(node)
    assert translation is not None
    return translation(assembler, *operands)


def _translation(node: Equation) -> Callable[..., Any] | None:
    name, source, result = node.name, node.operands[-1].dtype, node.results[0].dtype
    is_float = is_kernel_float(source)
    table = _ON_FLOATS if is_float else _ON_INTS if source == jnp.int32 else _ON_BOOLS
    if name == "convert_element_type":
        return lambda a, x: _cast(a, x, source, result)
    if name == "select_n":
        is_choice = len(node.operands) == 3 and node.operands[0].dtype == jnp.bool_
        return (lambda a, *xs: a.emit("SELECT", *xs)) if is_choice else None
    if any(x.dtype != source for x in node.operands) or result not in (source, jnp.bool_):
        return None
    if name in table:
        return lambda a, *xs: a.emit(table[name], *xs, dtype=result)
    if _MIRRORED.get(name) in table:
        return lambda a, x, y: a.emit(table[_MIRRORED[name]], y, x)
    if name == "ne":
        return lambda a, x, y: _negated(a, a.emit(table["eq"], x, y))
    if name == "not" and source == jnp.bool_:
        return _negated
    if name == "clamp" and "max" in table:
        return lambda a, low, x, high: a.emit(table["min"], a.emit(table["max"], x, low), high)
    if name == "is_finite":
        return lambda a, x: a.emit("LESS", a.emit("ABS", x), a.constant(np.inf, np.float32))
    power = {"square": 2, "integer_pow": node.params.get("y")}.get(name)
    if power and is_float and abs(power) <= _MOST_POWER:
        return lambda a, x: _power(a, x, power, result)
    return None


def _negated(a: Assembler, x: Any) -> Any:
    return a.emit("XOR", x, a.constant(1, np.int32))


def _power(a: Assembler, x: Any, power: int, dtype: DType) -> Any:
    y = x
    for _ in range(abs(power) - 1):
        y = a.emit("MUL", y, x, dtype=dtype)
    return y if power > 0 else a.emit("DIV", a.constant(1, np.float32), y, dtype=dtype)


def _cast(a: Assembler, x: Any, source: DType, result: DType) -> Any:
    if result == jnp.bool_:
        equal = "EQUAL" if is_kernel_float(source) else "INT_EQUAL"
        return _negated(a, a.emit(equal, x, a.constant(0, np.int32)))
    if is_kernel_float(source) != is_kernel_float(result):
        return a.emit("TO_INT" if result == jnp.int32 else "TO_FLOAT", x, dtype=result)
    return a.emit("COPY", x, dtype=result) if result.itemsize == 2 else x
