"""From the options to a model file, and from that to a model on the device."""

from __future__ import annotations

import argparse
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from jaxggml import GGUFFile, models, open_gguf
from jaxggml._cli import output
from jaxggml._cli.compiled import keep_compiled_programs

if TYPE_CHECKING:
    from jaxggml.models import Model, Tokenizer

_HUB_SCHEME = "hf://"


def model_path(args: argparse.Namespace) -> Path:
    """Downloads the file first if need be."""
    path = _fetch(args.model, args.hf_repo, args.hf_file)
    # Nothing is left to clean up, so these can end the process at once, even while XLA compiles.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return path


def open_model(args: argparse.Namespace) -> GGUFFile:
    return open_gguf(model_path(args), mmap=args.mmap)


def load(file: GGUFFile, args: argparse.Namespace) -> tuple[Model, Tokenizer | None]:
    model, tokenizer = _load_plain(file, args)
    for path, scale in args.lora:
        model = model.with_adapters(models.load_adapters(path, model), scale=scale)
    return model, tokenizer


def _load_plain(file: GGUFFile, args: argparse.Namespace) -> tuple[Model, Tokenizer | None]:
    keep_compiled_programs()
    precision = None if args.precision == "default" else args.precision
    with output.meter("Loading", "tensor") as progress:
        return models.load(file, precision=precision, progress=progress)


def load_for_text(file: GGUFFile, args: argparse.Namespace) -> tuple[Model, Tokenizer]:
    model, tokenizer = load(file, args)
    if tokenizer is None:
        raise ValueError(f"{args.command} needs a vocabulary, and the model file has none")
    return model, tokenizer


def draft(args: argparse.Namespace) -> Model | Literal["ngram"] | None:
    if args.model_draft is None:
        return "ngram" if args.ngram else None
    return _load_plain(open_gguf(_fetch(args.model_draft, None, None), mmap=args.mmap), args)[0]


def warn_of_context(model: Model, tokens: int) -> None:
    if tokens > (trained := model.config.context_length):
        output.note(
            f"warning: the model was trained on a context of {trained:,} tokens, so its "
            f"predictions get worse on the way to {tokens:,}"
        )


def _fetch(model: str | None, repository: str | None, name: str | None) -> Path:
    if name is not None and repository is None:
        raise ValueError("--hf-file needs --hf-repo")
    if model is not None:
        if not model.startswith(_HUB_SCHEME):
            return Path(model)
        parts = model.removeprefix(_HUB_SCHEME).split("/")
        repository, name = "/".join(parts[:2]), "/".join(parts[2:])
    if repository is None:
        from jaxggml._cli.default_model import default_model

        return default_model()
    from jaxggml._cli.hub import download_gguf

    return download_gguf(repository, name)
