"""llama.cpp's named mixes: which format each weight of a model gets."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxggml._core.qtype import QType


class Place(NamedTuple):
    """Where a weight is, and in what kind of model."""

    role: str  # "head", "embedding", "q", "k", "v", "attention_output", "gate", "up", "down" or "".
    holds_experts: bool
    layer: int  # Among those that have this role, as is the count.
    layers: int
    queries_per_key: int
    experts: int
    has_imatrix: bool


Condition = Callable[[Place], bool]
# For each role, formats with their conditions. The first that holds decides.
Exceptions = Mapping[str, Mapping[str, Condition]]


@dataclasses.dataclass(frozen=True)
class Mix:
    file_type: int  # `general.file_type` has its own numbering.
    usual: str
    exceptions: Exceptions = dataclasses.field(default_factory=dict)
    needs_imatrix: bool = False

    def format_at(self, place: Place) -> QType:
        usual = QType(self.usual)
        if not usual.is_quantized or usual is QType.Q8_0:
            return usual
        if usual is QType.MXFP4:
            return usual if place.holds_experts else QType.Q8_0
        choices = {"head": {"Q6_K": _always}, **self.exceptions}.get(place.role, {})
        chosen = next((QType(name) for name, holds in choices.items() if holds(place)), usual)
        if self.usual.startswith(("IQ1", "IQ2")):
            return chosen
        # In Mixtral and in models of 70 billion weights, these are too small a share to save on.
        if place.role in ("k", "v") and _eight_experts(place):
            return QType.Q8_0
        if place.role == "v" and place.layers == 80 and place.queries_per_key > 1:
            return QType.Q5_K if chosen in (QType.Q3_K, QType.Q4_K) else chosen
        return chosen


def _always(place: Place) -> bool:
    return True


def _first(count: int) -> Condition:
    return lambda place: place.layer < count


def _early(place: Place) -> bool:
    return place.layer < place.layers // 8


def _middle(place: Place) -> bool:
    return place.layers // 8 <= place.layer < 7 * place.layers // 8


def _half(place: Place) -> bool:
    """Both ends, and every third layer between."""
    return not _middle(place) or (place.layer - place.layers // 8) % 3 == 2


def _grouped(place: Place) -> bool:
    return place.queries_per_key >= 4


def _eight_experts(place: Place) -> bool:
    return place.experts == 8


def _unweighted(place: Place) -> bool:
    return not place.has_imatrix


def _both(a: Condition, b: Condition) -> Condition:
    return lambda place: a(place) and b(place)


def _output(usual: str | None = None) -> Exceptions:
    return {"attention_output": {"Q5_K": _eight_experts} | ({usual: _always} if usual else {})}


def _tiny(file_type: int, usual: str, better: str, output: str) -> Mix:
    """The mixes of under three bits, which give `better` to their weakest spots."""
    exceptions: Exceptions = {
        "head": {"Q5_K": _always},
        "embedding": {better: _always},
        "k": {"Q4_K": _eight_experts},
        "v": {"Q4_K": lambda place: _grouped(place) or place.experts >= 4, better: _always},
        "down": {better: _early},
        **_output(output),
    }
    return Mix(file_type, usual, exceptions, needs_imatrix=True)


_TERNARY: Exceptions = {"embedding": {"Q4_K": _always}}
_IQ4: Exceptions = {
    "v": {"Q5_K": _grouped},
    "down": {"Q5_K": _both(_early, _unweighted)},
    **_output(),
}
_HALF_IN_Q6_K: Exceptions = {"v": {"Q6_K": _half}, "down": {"Q6_K": _half}}


def _early_with_imatrix(place: Place) -> bool:
    return _early(place) and place.has_imatrix


MIXES = {
    "F32": Mix(0, "F32"),
    "F16": Mix(1, "F16"),
    "BF16": Mix(32, "BF16"),
    "Q8_0": Mix(7, "Q8_0"),
    "Q6_K": Mix(18, "Q6_K"),
    "Q5_K_M": Mix(17, "Q5_K", _HALF_IN_Q6_K),
    "Q5_K_S": Mix(16, "Q5_K"),
    "Q5_1": Mix(9, "Q5_1"),
    "Q5_0": Mix(8, "Q5_0", {"down": {"Q5_1": _early_with_imatrix}}),
    "Q4_K_M": Mix(15, "Q4_K", {**_HALF_IN_Q6_K, **_output()}),
    "Q4_K_S": Mix(14, "Q4_K", {"v": {"Q5_K": _first(4)}, "down": {"Q5_K": _early}, **_output()}),
    "Q4_1": Mix(3, "Q4_1"),
    "Q4_0": Mix(2, "Q4_0", {"down": {"Q4_1": _early_with_imatrix}}),
    "IQ4_NL": Mix(25, "IQ4_NL", _IQ4),
    "IQ4_XS": Mix(30, "IQ4_XS", _IQ4),
    "MXFP4_MOE": Mix(38, "MXFP4"),
    "Q3_K_L": Mix(
        13,
        "Q3_K",
        {
            "v": {"Q5_K": _always},
            "down": {"Q5_K": _always},
            "attention_output": {"Q3_K": _eight_experts, "Q5_K": _always},
        },
    ),
    "Q3_K_M": Mix(
        12,
        "Q3_K",
        {
            "v": {"Q5_K": _first(2), "Q4_K": _always},
            "down": {"Q5_K": lambda place: place.layer < place.layers // 16, "Q4_K": _always},
            **_output("Q4_K"),
        },
    ),
    "Q3_K_S": Mix(11, "Q3_K", _output()),
    "IQ3_M": Mix(
        27,
        "IQ3_S",
        {
            "v": {"Q4_K": _always},
            "down": {"Q4_K": lambda at: _half(at) if _eight_experts(at) else _early(at)},
            **_output("Q4_K"),
        },
    ),
    "IQ3_S": Mix(26, "IQ3_S", {"v": {"Q4_K": _grouped}, **_output()}),
    "IQ3_XS": Mix(
        22,
        "IQ3_S",
        {
            **{role: {"IQ3_XXS": _always} for role in ("q", "k")},
            **{role: {"IQ3_XXS": _middle} for role in ("gate", "up")},
            "v": {"Q4_K": _grouped},
            **_output(),
        },
    ),
    "IQ3_XXS": Mix(
        23,
        "IQ3_XXS",
        {
            "head": {"Q5_K": _always},
            "embedding": {"IQ3_S": _always},
            **{role: {"IQ2_S": _always} for role in ("q", "k")},
            "v": {"Q4_K": _grouped},
            **_output("IQ3_S"),
        },
        needs_imatrix=True,
    ),
    "Q2_K": Mix(
        10,
        "Q2_K",
        {"v": {"Q4_K": _grouped, "Q3_K": _always}, "down": {"Q3_K": _always}, **_output("Q3_K")},
    ),
    "Q2_K_S": Mix(
        21, "Q2_K", {"v": {"Q4_K": _grouped}, "down": {"Q4_K": _early}}, needs_imatrix=True
    ),
    "IQ2_M": _tiny(29, "IQ2_S", better="IQ3_S", output="IQ3_S"),
    "IQ2_S": _tiny(28, "IQ2_XS", better="IQ3_S", output="IQ3_S"),
    "IQ2_XS": _tiny(20, "IQ2_XS", better="Q2_K", output="IQ2_XS"),
    "IQ2_XXS": _tiny(19, "IQ2_XXS", better="Q2_K", output="IQ2_XXS"),
    "IQ1_M": _tiny(31, "IQ1_M", better="Q2_K", output="IQ2_XXS"),
    "IQ1_S": _tiny(24, "IQ1_S", better="Q2_K", output="IQ2_XXS"),
    "Q2_0": Mix(41, "Q2_0", _TERNARY),
    "TQ2_0": Mix(37, "TQ2_0", _TERNARY),
    "TQ1_0": Mix(36, "TQ1_0", _TERNARY),
    "Q1_0": Mix(40, "Q1_0"),
}
MIXES |= {name: MIXES[f"{name}_M"] for name in ("Q5_K", "Q4_K", "Q3_K")}
