"""`load`: a decoder and its tokenizer from a GGUF file."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxggml import GGUFFile, open_gguf
from jaxggml.models._config import Precision, read_config
from jaxggml.models._decoder import Model
from jaxggml.models._metadata import Metadata, has_tokenizer
from jaxggml.models._parallel import plan
from jaxggml.models._tensors import build_model
from jaxggml.models._transfers import transfers

if TYPE_CHECKING:
    from jaxggml.models._text.tokenizer import Tokenizer


def load(
    path: str | os.PathLike[str] | GGUFFile,
    *,
    precision: Precision = None,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    tensor_axis: str | None = None,
    expert_axis: str | None = None,
    mmap: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> tuple[Model, Tokenizer | None]:
    """Puts a GGUF model on JAX's default device, or on a mesh.

    Args:
        path: The file, any shard of a split one, or what `open_gguf` has made of it.
        precision: None or "highest", for every product and for attention.
        dtype: The activations' type: float32, which is the default, bfloat16 or float16. The
            residual stream, the router and the logits are float32 in any case.
        mesh: Devices to split the model across, with Explicit axes.
        tensor_axis: The mesh axis that splits the heads, the MLPs and the vocabulary.
        expert_axis: The one that splits the experts. It may be the same.
        mmap: As in `open_gguf`.
        progress: Called with how many tensors have been loaded and how many there are, from
            none to all.

    Returns:
        The model and its tokenizer, which is None if the file says that it has none.

    Raises:
        ValueError: The file needs something that the decoder does not do, or does not fit the mesh.
    """
    if precision not in (None, "highest"):
        raise ValueError(f"precision must be None or 'highest', not {precision!r}")
    name = jnp.dtype("float32" if dtype is None else dtype).name
    if name not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {name}")
    if mmap and isinstance(path, GGUFFile):
        raise ValueError("the file is open already, so pass mmap to open_gguf")
    file = path if isinstance(path, GGUFFile) else open_gguf(path, mmap=mmap)
    config = dataclasses.replace(read_config(file.metadata), precision=precision, dtype=name)
    if (mesh, tensor_axis, expert_axis) != (None, None, None):
        parallel = plan(mesh, tensor_axis, expert_axis, config.heads, config.kv_heads)
        config = dataclasses.replace(config, parallel=parallel)
        file = file._placed(parallel.of_tensor)
    with transfers(file, progress) as read:
        tokenizer = _tokenizer(file.metadata) if has_tokenizer(file.metadata) else None
        return build_model(config, file, read), tokenizer


def _tokenizer(metadata: Metadata) -> Tokenizer:
    try:
        from jaxggml.models._text.tokenizer import Tokenizer
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error.name} is missing: install the 'generate' extra, jaxggml[generate]"
        ) from error
    return Tokenizer(metadata)
