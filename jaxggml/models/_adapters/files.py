"""`load_adapters` and `save_adapters`."""

from __future__ import annotations

import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxggml import GGUFError
from jaxggml.models._adapters import joined, pairs
from jaxggml.models._adapters.llama_cpp import read_lora, write_lora
from jaxggml.models._model import Model
from jaxggml.models.layers._source import Adapter, Record


def load_adapters(path: str | os.PathLike[str], model: Model) -> dict[str, Adapter]:
    """Reads LoRA adapters for `model.with_adapters`, in float32 and with their scale in `up`.

    Args:
        path: llama.cpp's LoRA GGUF, or a folder that PEFT has saved.
        model: The model that they are for.

    Raises:
        ValueError: They are for another model, or need something that is not applied.
    """
    record, path = _record(model), Path(path)
    path.stat()
    try:
        adapters = joined.fitted(_read(path, model), record)
        # Gemma 4's last layers, for example, have keys and values that nothing reads.
        adapters = {n: own for n, own in adapters.items() if f"{n}.weight" not in record.skipped}
        if not adapters:
            raise ValueError("it adapts none of the model's matrices")
        for name, (down, up) in adapters.items():
            _check_fits(name, down.shape, up.shape, record)
    except GGUFError:
        raise  # It names the file already.
    except ValueError as error:
        raise ValueError(f"cannot apply the adapter {path}: {error}") from None
    return {name: (jnp.asarray(down), jnp.asarray(up)) for name, (down, up) in adapters.items()}


def save_adapters(
    path: str | os.PathLike[str], adapters: pairs.Adapters, model: Model, *, scale: float = 1.0
) -> None:
    """Writes llama.cpp's LoRA GGUF, in float32. The file appears whole or not at all.

    Args:
        path: Where to write. It may be an earlier adapter, but no other GGUF file.
        adapters: As for `model.with_adapters`, and so is `scale`.
        model: The model that they are for. Any adapters of its own are not written.
    """
    record = _record(model)
    if not (checked := pairs.checked(adapters, record.adaptable, scale)):
        raise ValueError("there are no adapters to save")
    arrays = {
        name: (np.asarray(down, np.float32), np.asarray(up, np.float32))
        for name, (down, up) in checked.items()
    }
    for whole in model._recipe.split_on_loading:  # llama.cpp keeps these as the file has them.
        arrays = joined.with_parts_joined(arrays, whole, record.mergeable.get(whole, {}))
    write_lora(Path(path), arrays, model._recipe.keys.metadata)


def _record(model: Model) -> Record:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a Model, not {type(model).__name__}")
    return model._recipe.record(model._weights)


def _read(path: Path, model: Model) -> dict[str, joined.Pair]:
    if not (path.is_dir() or path.suffix == ".safetensors"):
        return read_lora(path, model._recipe.keys.metadata)
    # Imported here, because it needs the `generate` extra and `import jaxggml` must not.
    from jaxggml.models._adapters.peft import read_peft

    return read_peft(path, model)


def _check_fits(name: str, down: tuple[int, ...], up: tuple[int, ...], record: Record) -> None:
    if name in ("token_embd", "output"):
        raise ValueError(f"it adapts {name}, but only the layers' matrices take adapters")
    if name not in record.adaptable:
        raise ValueError(f"it is for another model: this one has no matrix {name}")
    try:
        pairs.check_shapes(name, down, up, record.adaptable[name])
    except ValueError as error:
        raise ValueError(f"it is for another model: {error}") from None
