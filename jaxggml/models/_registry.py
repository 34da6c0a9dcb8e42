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


def register(name: str, build: Build, model_types: Mapping[str, Convert] | None = None) -> None:
    """Lets `load` open files of another architecture. Models that are loaded already do not change.

    Args:
        name: The files' `general.architecture`. It replaces an earlier one of that name.
        build: Wires a file's settings and tensors into a decoder.
        model_types: For `jaxggml quantize`: how to convert each `model_type` of a checkpoint.
    """
    if not (isinstance(name, str) and name and callable(build)):
        raise TypeError(f"register takes a name and a function, not {name!r} and {build!r}")
    ARCHITECTURES[name] = build
    MODEL_TYPES.update({kind: ModelType(name, f) for kind, f in (model_types or {}).items()})


def build_for(name: object) -> Build:
    if not isinstance(name, str) or name not in ARCHITECTURES:
        known = ", ".join(sorted(ARCHITECTURES))
        raise ValueError(f"unsupported architecture {str(name)!r}: supported are {known}")
    return ARCHITECTURES[name]
