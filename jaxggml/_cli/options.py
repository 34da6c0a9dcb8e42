"""Options that several commands share, and the types of their values."""

import argparse
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxggml._qtype import CACHE_TYPES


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


def add_arithmetic(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("arithmetic")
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
    for flag, metavar, kind, default, meaning in (
        ("--temp", "T", number(float, 0), 0.8, "the temperature; 0 takes the likeliest token"),
        ("--top-k", "N", number(int, 0), 0, "keep the N likeliest tokens; 0 keeps all"),
        ("--top-p", "P", share, 1.0, "keep the fewest tokens whose probabilities add up to P"),
        ("--min-p", "P", share, 0.05, "drop tokens less than P times as likely as the likeliest"),
    ):
        summary = f"{meaning} (default: {default})"
        group.add_argument(flag, type=kind, default=default, metavar=metavar, help=summary)
    group.add_argument(
        "-s",
        "--seed",
        type=number(int, -1),
        default=-1,
        metavar="N",
        help="seed for sampling (default: -1, a random one)",
    )


def sampling(args: argparse.Namespace) -> dict[str, Any]:
    seed = secrets.randbits(32) if args.seed == -1 else args.seed
    cuts = {"top_k": args.top_k, "top_p": args.top_p, "min_p": args.min_p}
    return {"temperature": args.temp, **cuts, "seed": seed}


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
        return Path(path).read_text("utf-8-sig").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8 at byte {error.start}") from None
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{path}: {error.strerror}") from None
