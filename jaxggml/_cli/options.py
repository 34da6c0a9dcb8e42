"""Options that several commands share, and the types of their values."""

import argparse
import contextlib
import math
import os
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxggml._cli import output
from jaxggml._core.qtype import CACHE_TYPES
from jaxggml._files import read_text
from jaxggml.models import Sampling


class _Setting(NamedTuple):
    """An option for a field of `Sampling`."""

    flag: str
    key: str | None  # Under `general.sampling`, where a file may recommend another default.
    default: float
    lowest: int
    highest: int
    meaning: str


_ANY = 2**32 - 1
_SAMPLING = {
    "temperature": _Setting(
        "temp", "temp", 0.8, 0, _ANY, "the temperature; 0 takes the likeliest token"
    ),
    "top_k": _Setting("top-k", "top_k", 0, 0, _ANY, "keep the N likeliest tokens; 0 keeps all"),
    "top_p": _Setting(
        "top-p", "top_p", 1.0, 0, 1, "keep the fewest tokens whose probabilities add up to X"
    ),
    "min_p": _Setting(
        "min-p", "min_p", 0.05, 0, 1, "drop tokens less than X times as likely as the likeliest"
    ),
    "repetition_penalty": _Setting(
        "repeat-penalty", "penalty_repeat", 1.0, 0, _ANY, "divide the logits of earlier tokens by X"
    ),
    "repetition_window": _Setting(
        "repeat-last-n", "penalty_last_n", -1, -1, _ANY, "among the last N; -1 for all"
    ),
    "presence_penalty": _Setting(
        "presence-penalty", None, 0.0, -100, 100, "take X from the logits of the reply's tokens"
    ),
    "frequency_penalty": _Setting(
        "frequency-penalty", None, 0.0, -100, 100, "the same, for each time that it has them"
    ),
}
# Samplers that files recommend and that there is none of here. Zero turns them off.
_OTHER_SAMPLERS = ("mirostat", "xtc_probability")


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
    for flag, kind, value, meaning in (
        ("--lora", _adapter, "PATH", "llama.cpp's LoRA GGUF, or a PEFT folder; may be repeated"),
        ("--lora-scaled", _scaled_adapter, "PATH:SCALE", "the same, with its effect times SCALE"),
    ):
        group.add_argument(
            flag, type=kind, action="append", default=[], dest="lora", metavar=value, help=meaning
        )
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


def _adapter(path: str) -> tuple[Path, float]:
    if not os.path.exists(path):  # Said before the model takes its time to load.
        raise argparse.ArgumentTypeError(f"{path}: No such file or directory")
    return Path(path), 1.0


def _scaled_adapter(argument: str) -> tuple[Path, float]:
    path, _, scale = argument.rpartition(":")
    with contextlib.suppress(ValueError):
        if path and math.isfinite(float(scale)):
            return _adapter(path)[0], float(scale)
    raise argparse.ArgumentTypeError(f"{argument} is not PATH:SCALE, such as adapter.gguf:0.5")


def add_speculation(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speculative decoding")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "-md", "--model-draft", metavar="FILE", help="a smaller model that guesses the next tokens"
    )
    source.add_argument("--ngram", action="store_true", help="look guesses up in the text so far")
    group.add_argument(
        "--draft-max",
        type=number(int, 1, 63),
        metavar="N",
        help="most guesses in a step (default: 3 from a model, 7 by lookup)",
    )


def cache_types(args: argparse.Namespace) -> dict[str, Any]:
    return {"key_type": args.cache_type_k, "value_type": args.cache_type_v}


def add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    for name, (flag, key, default, lowest, highest, meaning) in _SAMPLING.items():
        otherwise = ", or in generate, the file's" if key else ""
        group.add_argument(
            f"--{flag}",
            dest=name,
            type=number(type(default), lowest, highest),
            metavar="N" if isinstance(default, int) else "X",
            help=f"{meaning} (default: {default}{otherwise})",
        )
    group.add_argument(
        "-s",
        "--seed",
        type=number(int, -1),
        default=-1,
        metavar="N",
        help="seed for sampling (default: -1, a random one)",
    )


def sampling(args: argparse.Namespace, metadata: Mapping[str, Any] | None = None) -> Sampling:
    """Each setting comes from its option, or else from the metadata, or else from the defaults."""

    def recommended(key: str | None, default: float, lowest: int = 0) -> Any:
        value = (metadata or {}).get(f"general.sampling.{key}", default)
        if not isinstance(value, int | float | np.number) or not np.isfinite(value):
            raise ValueError(f"general.sampling.{key} must be a number, not {value!r:.60}")
        return type(default)(max(value, lowest))  # In llama.cpp, a negative value turns a cut off.

    for key in _OTHER_SAMPLERS:
        if value := recommended(key, 0.0):
            output.note(f"warning: the file recommends {key} {value:g}, which is not applied")
    values = {name: getattr(args, name) for name in _SAMPLING}
    for name, setting in _SAMPLING.items():
        if values[name] is None:
            values[name] = recommended(setting.key, setting.default, setting.lowest)
    if values["repetition_window"] == -1:
        values["repetition_window"] = None
    return Sampling(**values, seed=secrets.randbits(32) if args.seed == -1 else args.seed)


def number(
    kind: type[int] | type[float], minimum: int, maximum: int = _ANY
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
