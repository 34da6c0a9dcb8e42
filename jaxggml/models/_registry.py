"""The architectures, by their names in GGUF files and in checkpoints."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxggml.models._conversion import Conversion
from jaxggml.models.layers import Decoder, Source

Build = Callable[[Source], Decoder]
Convert = Callable[[Conversion], None]


class ModelType(NamedTuple):
    architecture: str
    convert: Convert


ARCHITECTURES: dict[str, Build] = {}
MODEL_TYPES: dict[str, ModelType] = {}
LAYOUTS: dict[str, Convert] = {}


def register(
    name: str,
    build: Build,
    model_types: Mapping[str, Convert] | None = None,
    *,
    layout: Convert | None = None,
) -> None:
    """Lets `load` open files of another architecture. Models that are loaded already do not change.

    Args:
        name: The files' `general.architecture`. It replaces an earlier one of that name.
        build: Wires a file's settings and tensors into a decoder.
        model_types: For `jaxggml quantize`: how to convert each `model_type` of a checkpoint.
        layout: For PEFT's adapters: fills in the `names` and `changes` of the matrices. It has
            only a file's `keys` to go by, and no `config`.
    """
    if not (isinstance(name, str) and name and callable(build)):
        raise TypeError(f"register takes a name and a function, not {name!r} and {build!r}")
    ARCHITECTURES[name] = build
    MODEL_TYPES.update({kind: ModelType(name, f) for kind, f in (model_types or {}).items()})
    if layout is not None:
        LAYOUTS[name] = layout


def usual_layout(to: Conversion) -> None:
    """For matrices that have a Llama's names in checkpoints, and the same rows in GGUF."""


def build_for(name: object) -> Build:
    if not isinstance(name, str) or name not in ARCHITECTURES:
        known = ", ".join(sorted(ARCHITECTURES))
        raise ValueError(f"unsupported architecture {str(name)!r}: supported are {known}")
    return ARCHITECTURES[name]
