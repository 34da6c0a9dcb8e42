"""The default model: SmolLM2, downloaded and quantized into a GGUF file once."""

from pathlib import Path

import huggingface_hub
import jax
from tqdm import tqdm

from jaxggml import QType, quantize, save_gguf
from jaxggml.models._checkpoint import read_checkpoint
from jaxggml.models._hub import download_files

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Pinned, so that everyone gets the same model.
_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")

# `general.file_type` has its own numbering.
_FILE_TYPES = {QType.F32: 0, QType.Q8_0: 7}


def default_model() -> Path:
    """The path of the quantized file. Only the first call needs the network."""
    path = huggingface_hub.cached_assets_path("jaxggml") / "SmolLM2-135M-Instruct-Q8_0.gguf"
    if not path.exists():
        convert(download(), path, QType.Q8_0)
    return path


def download() -> Path:
    """The folder that holds the original checkpoint."""
    return download_files(REPOSITORY, _FILES, _REVISION).parent


def convert(checkpoint: Path, path: Path, qtype: QType) -> None:
    """Writes a SmolLM2 checkpoint as a GGUF file whose matrices are F32 or Q8_0."""
    metadata, originals = read_checkpoint(checkpoint)
    tensors = {}
    for name, tensor in tqdm(originals.items(), desc="Quantizing", disable=None):
        (matrix,) = tensor.matrices()
        stored = quantize(matrix, qtype) if len(tensor.shape) == 2 else matrix[0]
        tensors[name] = jax.block_until_ready(stored)  # Keeps the progress bar honest.
    general = {
        "general.alignment": 64,  # So that the CPU uses every tensor in place.
        "general.name": REPOSITORY,
        "general.license": "apache-2.0",
        "general.file_type": _FILE_TYPES[qtype],
        "general.quantization_version": 2,
    }
    save_gguf(path, tensors, metadata | general)
