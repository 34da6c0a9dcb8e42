"""A Hugging Face checkpoint, seen as the tensors and metadata of a GGUF file.

The reference is transformers. Each setting and tensor is used, known to change nothing, or refused.
"""

from pathlib import Path
from typing import Any

from jaxggml._quantizer.checkpoint.config import read_model, refuse_unread
from jaxggml._quantizer.checkpoint.generation import generation_metadata
from jaxggml._quantizer.checkpoint.shards import stored_tensors
from jaxggml._quantizer.checkpoint.tensors import gguf_tensors
from jaxggml._quantizer.checkpoint.tokenizer import tokenizer_metadata
from jaxggml._quantizer.tensor import Tensor
from jaxggml.models._conversion.document import Document
from jaxggml.models._registry import build_for
from jaxggml.models._structure import read_structure
from jaxggml.models.layers._settings import Settings

# Files that make the model another than the one in its own tensors.
_REFUSED_FILES = {
    "adapter_config.json": "merge the adapter into the weights first, or move it away",
    "hf_quant_config.json": "start from the model's floats",
    "quantize_config.json": "start from the model's floats",
}


def read_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """`path` is the checkpoint's folder, or a safetensors file in it."""
    path.stat()
    folder = path if path.is_dir() else path.parent
    for name, advice in _REFUSED_FILES.items():
        if (folder / name).exists():
            raise ValueError(f"the checkpoint has {folder / name}: {advice}")
    try:
        settings = Document.read(folder / "config.json")
        model = read_model(settings)
        metadata, conversion = model.metadata(), model.conversion
        size = Settings(metadata).size("vocab_size")
        metadata |= tokenizer_metadata(folder, conversion, size)
        metadata |= generation_metadata(folder, (conversion.config, settings), metadata)
        stored = stored_tensors(path, settings.get("transformers_weights"))
        refuse_unread(settings, model)
        tensors = gguf_tensors(stored, model)
    except KeyError as error:
        raise ValueError(f"the checkpoint in {folder} lacks {error}") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f"the checkpoint in {folder} has a value of a wrong type: {error}"
        ) from error
    # A file gives a stack of experts with its scales as one tensor.
    shapes = {name: t.shape for name, t in tensors.items() if not name.endswith("_exps.scale")}
    read_structure(build_for(model.architecture), metadata, shapes)
    return metadata, dict(sorted(tensors.items(), key=lambda item: _natural_order(item[0])))


def _natural_order(name: str) -> list[str]:
    return [part.zfill(8) if part.isdigit() else part for part in name.split(".")]
