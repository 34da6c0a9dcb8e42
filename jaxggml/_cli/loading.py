"""From the options to a model file, and from that to a model on the device."""

from __future__ import annotations

import argparse
import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from jaxggml import models
from jaxggml._cli import output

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


def load(args: argparse.Namespace) -> tuple[Model, Tokenizer | None]:
    _keep_compiled_programs()
    precision = None if args.precision == "default" else args.precision
    path = model_path(args)
    with output.meter("Loading", "tensor") as progress:
        return models.load(path, precision=precision, progress=progress)


def load_for_text(args: argparse.Namespace) -> tuple[Model, Tokenizer]:
    model, tokenizer = load(args)
    if tokenizer is None:
        raise ValueError(f"{args.command} needs a vocabulary, and the model file has none")
    return model, tokenizer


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


def _keep_compiled_programs() -> None:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    jax.config.update(
        "jax_compilation_cache_dir", str(Path(HF_ASSETS_CACHE, "jaxggml", "compiled"))
    )
    # JAX keeps only slow compilations by default, but a start also has many quick ones.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
