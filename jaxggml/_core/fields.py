"""The words that declare an operation's operands and results.

Axes are labelled in a string such as `"*T k? K"`. Axes with the same label have the same size.
`*T` stands for any number of axes, `k?` may also have size 1 and then broadcasts, and `1` is an
axis of size 1.
"""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, NamedTuple


class Axis(NamedTuple):
    label: str
    variadic: bool
    broadcasts: bool


class Kind(enum.Enum):
    """What an array holds. Each value names its twin in ffi/plan/arrays.h."""

    FLOATS = "kFloats"  # float32, float16 or bfloat16. Other floats are cast to float32.
    FLOATS_OR_FP8 = "kFloatsOrFp8"
    FLOAT32 = "kFloat32"
    INT32 = "kInt32"
    BOOL = "kBool"
    BLOCKS = "kBlocks"  # An operand is a `Stack`, and a result is its bytes.
    SCALE = "kScale"  # The factors for values with these axes; see scales.py.
    ANY = "kAny"  # Any type and any shape, which the kernel checks itself.


def _parse(axes: str) -> tuple[Axis, ...]:
    return tuple(Axis(word.strip("*?"), word[0] == "*", word[-1] == "?") for word in axes.split())


@dataclasses.dataclass(frozen=True)
class Operand:
    """The declaration of one operand; see `operand`."""

    kind: Kind
    axes: tuple[Axis, ...]
    optional: bool
    activation: bool
    indexes: str | None
    native: bool
    many: bool


def operand(
    kind: Kind,
    axes: str = "",
    *,
    default: Any = dataclasses.MISSING,
    activation: bool = False,
    indexes: str | None = None,
    native: bool = True,
    many: bool = False,
) -> Any:
    """Declares an operand, as the value of an annotated field.

    Args:
        default: None makes it optional.
        activation: Whether the CUDA kernel reads it only after the kernel before has ended. If
            earlier steps write nothing else of a step's, its kernel fetches the rest meanwhile.
        indexes: For ids, the label of the axis that they choose from.
        native: False if `Operation.local` uses it up, so that no kernel sees it.
        many: Whether it is a tuple of arrays.
    """
    declared = Operand(kind, _parse(axes), default is None, activation, indexes, native, many)
    return dataclasses.field(default=default, metadata={"operand": declared})


class Result:
    """Declares a result, as a class attribute.

    Args:
        dtype: For floats, the attribute that holds their type, or the operand whose type they have.
        updates: The operand that it overwrites in place, whose axes and type it has.
        when: The attribute that says whether there is such a result.
        scratch: Whether only the kernels see it.
    """

    def __init__(
        self,
        kind: Kind,
        axes: str = "",
        *,
        dtype: str = "dtype",
        updates: str | None = None,
        when: str | None = None,
        scratch: bool = False,
    ) -> None:
        self.kind, self.axes, self.dtype = kind, _parse(axes), dtype
        self.updates, self.when, self.scratch = updates, when, scratch


FLOATS, FLOAT32S, INT32S, BOOLS = Kind.FLOATS, Kind.FLOAT32, Kind.INT32, Kind.BOOL
BLOCKS = Kind.BLOCKS
