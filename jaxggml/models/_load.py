"""`load`: a decoder and its tokenizer from a GGUF file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxggml import open_gguf
from jaxggml.models._config import Precision, read_config
from jaxggml.models._decoder import Model
from jaxggml.models._metadata import Metadata, has_tokenizer
from jaxggml.models._tensors import build_model
from jaxggml.models._transfers import transfers

if TYPE_CHECKING:
    from jaxggml.models._tokenizer import Tokenizer


def load(
    path: str | os.PathLike[str],
    *,
    precision: Precision = None,
    dtype: DTypeLike | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> tuple[Model, Tokenizer | None]:
    """Puts a GGUF model on JAX's default device.

    Args:
        path: The file, or any shard of a split one.
        precision: None or "highest", for every product and for attention.
        dtype: The activations' type: float32, which is the default, bfloat16 or float16. The
            residual stream, the router and the logits are float32 in any case.
        progress: Called with how many tensors have been loaded and how many there are, from
            none to all.

    Returns:
        The model and its tokenizer, which is None if the file says that it has none.

    Raises:
        ValueError: The file needs something that the decoder does not do.
    """
    if precision not in (None, "highest"):
        raise ValueError(f"precision must be None or 'highest', not {precision!r}")
    name = jnp.dtype("float32" if dtype is None else dtype).name
    if name not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {name}")
    file = open_gguf(path)
    config = dataclasses.replace(read_config(file.metadata), precision=precision, dtype=name)
    with transfers(file, progress) as read:
        tokenizer = _tokenizer(file.metadata) if has_tokenizer(file.metadata) else None
        return build_model(config, file, read), tokenizer


def _tokenizer(metadata: Metadata) -> Tokenizer:
    try:
        from jaxggml.models._tokenizer import Tokenizer
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error.name} is missing: install the 'generate' extra, jaxggml[generate]"
        ) from error
    return Tokenizer(metadata)
