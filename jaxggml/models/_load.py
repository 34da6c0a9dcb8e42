"""`load`: a decoder and its tokenizer from a GGUF file."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxggml import GGUFFile, open_gguf
from jaxggml.models._metadata import Metadata, has_tokenizer, required
from jaxggml.models._model import Model
from jaxggml.models._parallel import Parallel
from jaxggml.models._recipe import Keys, Recipe, overridden
from jaxggml.models._registry import build_for
from jaxggml.models._structure import read_structure
from jaxggml.models._transfers import transfers
from jaxggml.models._weights import prepared_weights
from jaxggml.models.layers._step import Precision

if TYPE_CHECKING:
    from jaxggml.models._text.tokenizer import Tokenizer


def load(
    path: str | os.PathLike[str] | GGUFFile,
    *,
    overrides: Mapping[str, Any] | None = None,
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
        overrides: Values for some of the file's keys, or None to remove one.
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
    if file.metadata.get("general.type") == "adapter":
        raise ValueError(
            "the file is an adapter: load its model, and give this to load_adapters or --lora"
        )
    metadata = overridden(file.metadata, overrides)
    build, parallel = build_for(required(metadata, "general.architecture")), None
    if mesh is not None or (tensor_axis, expert_axis) != (None, None):
        parallel = Parallel(cast(Mesh, mesh), tensor_axis, expert_axis)
    structure = read_structure(build, metadata, file._shapes(), precision, parallel)
    if parallel:
        file = file._placed(lambda name, _: structure.sharding(parallel, name))
    with transfers(file, progress) as read:
        tokenizer = _tokenizer(metadata) if has_tokenizer(metadata) else None
        weights = prepared_weights(structure, parallel, file, read)
    merged = tuple(
        n
        for n in structure.record.mergeable
        if f"{n}.weight" in file and f"{n}.weight" not in weights
    )
    recipe = Recipe(
        build, Keys(metadata), structure.sizes, structure.suppressed, name, parallel, None, merged
    )
    return Model(recipe, weights), tokenizer


def _tokenizer(metadata: Metadata) -> Tokenizer:
    try:
        from jaxggml.models._text.tokenizer import Tokenizer
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error.name} is missing: install the 'generate' extra, jaxggml[generate]"
        ) from error
    return Tokenizer(metadata)
