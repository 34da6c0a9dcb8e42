"""Options that several commands share, and the types of their values."""

import argparse
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxggml._cli import output
from jaxggml._core.qtype import CACHE_TYPES
from jaxggml._files import read_text

# By their names in the options and under `general.sampling`, where a file may recommend others.
_SAMPLING_DEFAULTS = {"temp": 0.8, "top_k": 0, "top_p": 1.0, "min_p": 0.05}
# Samplers that files recommend and that there is none of here, with the values that turn them off.
_OTHER_SAMPLERS = {"penalty_repeat": 1, "mirostat": 0, "xtc_probability": 0}


def add_model(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "-m",
        "--model",
        metavar="FILE",
        help="a GGUF file, or hf://OWNER/REPOSITORY/FILE "
        "(default: download and quantize SmolLM2-135M-Instruct)",
    )
    source.add_argument(
        "-hf",
        "--hf-repo",
        metavar="OWNER/REPOSITORY[:QUANT]",
        help="a Hugging Face repository (default QUANT: Q4_K_M, or the only model there)",
    )
    group.add_argument("-hff", "--hf-file", metavar="FILE", help="the file in that repository")


def add_running(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running the model")
    group.add_argument(
        "--mmap",
        action="store_true",
        help="on the CPU, use the file in place, for a model that is larger than memory",
    )
    group.add_argument(
        "--precision",
        choices=["default", "highest"],
        default="default",
        help="'highest' never rounds activations, and is slower",
    )
    for letter, part in (("k", "keys"), ("v", "values")):
        group.add_argument(
            f"-ct{letter}",
            f"--cache-type-{letter}",
            type=str.lower,
            choices=[qtype.name.lower() for qtype in CACHE_TYPES],
            metavar="TYPE",
            help=f"the type of the cached {part}: %(choices)s "
            "(default: f16, or f32 with --precision highest)",
        )


def cache_types(args: argparse.Namespace) -> dict[str, Any]:
    return {"key_type": args.cache_type_k, "value_type": args.cache_type_v}


def add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    share = number(float, 0, 1)
    for name, metavar, kind, meaning in (
        ("temp", "T", number(float, 0), "the temperature; 0 takes the likeliest token"),
        ("top_k", "N", number(int, 0), "keep the N likeliest tokens; 0 keeps all"),
        ("top_p", "P", share, "keep the fewest tokens whose probabilities add up to P"),
        ("min_p", "P", share, "drop tokens less than P times as likely as the likeliest"),
    ):
        summary = f"{meaning} (default: {_SAMPLING_DEFAULTS[name]}, or in generate, the file's)"
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=summary)
    group.add_argument(
        "-s",
        "--seed",
        type=number(int, -1),
        default=-1,
        metavar="N",
        help="seed for sampling (default: -1, a random one)",
    )


def sampling(args: argparse.Namespace, metadata: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Each setting comes from its option, or else from the metadata, or else from the defaults."""

    def recommended(name: str, default: float) -> Any:
        value = (metadata or {}).get(f"general.sampling.{name}", default)
        if not isinstance(value, int | float | np.number):
            raise ValueError(f"general.sampling.{name} must be a number, not {value!r:.60}")
        return type(default)(max(value, 0))  # In llama.cpp, a negative value turns a cut off.

    for name, off in _OTHER_SAMPLERS.items():
        if (value := recommended(name, float(off))) != off:
            output.note(f"warning: the file recommends {name} {value:g}, which is not applied")
    values = {
        name: recommended(name, default) if (given := getattr(args, name)) is None else given
        for name, default in _SAMPLING_DEFAULTS.items()
    }
    seed = secrets.randbits(32) if args.seed == -1 else args.seed
    return {"temperature": values.pop("temp"), **values, "seed": seed}


def number(
    kind: type[int] | type[float], minimum: int, maximum: int = 2**32 - 1
) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not minimum <= value <= maximum:
            raise argparse.ArgumentTypeError(f"{text} is not between {minimum} and {maximum}")
        return value

    return number


def text(argument: str) -> str:
    try:
        argument.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("not valid UTF-8") from None
    return argument


def file_text(path: str) -> str:
    """A text file's contents without the last line's end, as llama.cpp takes them."""
    try:
        return read_text(Path(path)).removesuffix("\n")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{path}: {error.strerror}") from None
