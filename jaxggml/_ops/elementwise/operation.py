"""The declaration of the elementwise step, and the encoding of its program.

A step writes one array, in one or more parts. A part loops over up to four axes. For each element
it loads some values, runs a list of instructions, and stores the last result. Loads and stores have
strides, so slices, broadcasts and transposes cost nothing. ffi/ops/elementwise.h is the other side.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxggml._core.declaration import Declaration
from jaxggml._core.fields import Kind, Result, operand

# Instructions work on 32 bits: a float32, an int32, or 0 or 1 for a boolean.
Opcode = enum.IntEnum(
    "Opcode",
    "ADD SUB MUL NEG SELECT COPY DIV MAX MIN POW ABS FLOOR CEIL SQRT RSQRT EXP EXPM1 LOG LOG1P "
    "LOGISTIC TANH ERF ERFC SIN COS LESS LESS_EQUAL EQUAL "
    "INT_ADD INT_SUB INT_MUL INT_MAX INT_MIN INT_LESS INT_LESS_EQUAL INT_EQUAL "
    "AND OR XOR TO_FLOAT TO_INT",
    start=0,
)


class Rounding(enum.IntEnum):
    """Of an instruction's result, to the type that it has in the user's function."""

    NONE = 0
    FLOAT16 = 1
    BFLOAT16 = 2


class Reduction(enum.IntEnum):
    """Along a part's last axis."""

    NONE = 0
    SUM = 1
    MAX = 2


class Most(enum.IntEnum):
    """What one part can have."""

    AXES = 4
    LOADS = 8
    CONSTANTS = 12
    INSTRUCTIONS = 32


class Access(NamedTuple):
    """Element `start + sum(strides * index)` of the input with this number, or of the result."""

    array: int
    start: int
    strides: tuple[int, ...]


class Instruction(NamedTuple):
    """Its operands are registers, which hold the loads, then the constants, then each result."""

    opcode: int
    rounding: Rounding
    operands: tuple[int, ...]


class Part(NamedTuple):
    sizes: tuple[int, ...]
    loads: tuple[Access, ...]
    constants: tuple[int, ...]  # Their bits.
    instructions: tuple[Instruction, ...]
    reduction: Reduction
    store: Access
    # For a cache update, int32 numbers that move the store by as many times `place_unit`, or drop
    # it if they are negative.
    places: Access | None

    def words(self) -> Iterator[int]:
        yield from (*self.sizes, self.reduction, len(self.loads), len(self.constants))
        yield from (len(self.instructions), self.places is not None)
        for access in (*self.loads, self.store, *filter(None, [self.places])):
            yield from (access.array, access.start, *access.strides)
        yield from self.constants
        for opcode, rounding, operands in self.instructions:
            yield from (opcode, rounding, *(*operands, 0, 0)[:3])


class Elementwise(Declaration):
    name = "elementwise"

    inputs: tuple[Any, ...] = operand(Kind.ANY, many=True, activation=True)
    table: Any = operand(Kind.ANY, default=None, activation=True)  # If given, it becomes `y`.
    program: tuple[int, ...]  # The words of the parts.
    place_unit: int = 1
    primitives: str  # What it stands for, for `explain`.

    y = Result(Kind.ANY, updates="table")

    kernels = ("cpu", "cuda")
    shares_launches = True
    prepared_as = "ElementwiseParts"
    enums = (Opcode, Rounding, Reduction, Most)
