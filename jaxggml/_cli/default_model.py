"""The default model: SmolLM2, downloaded and quantized into a GGUF file once."""

from pathlib import Path

import huggingface_hub

from jaxggml._cli import quantize
from jaxggml._cli.hub import download_files
from jaxggml._quantizer.checkpoint import read_checkpoint
from jaxggml._quantizer.mixes import MIXES
from jaxggml._quantizer.plan import Recipe, plan
from jaxggml._quantizer.stream import Stream

_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Pinned, so that everyone gets the same model.
_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_METADATA = {
    "general.alignment": 64,  # So that with --mmap, the CPU uses every tensor in place.
    "general.name": _REPOSITORY,
    "general.license": "apache-2.0",
}


def default_model() -> Path:
    """The path of the quantized file. Only the first call needs the network."""
    path = huggingface_hub.cached_assets_path("jaxggml") / "SmolLM2-135M-Instruct-Q8_0.gguf"
    if not path.exists():
        metadata, tensors = read_checkpoint(download())
        mix = MIXES["Q8_0"]
        changes = plan(tensors, metadata, Recipe(mix), has_imatrix=False)
        quantize.write(path, Stream(tensors, changes, None), mix, metadata | _METADATA)
    return path


def download() -> Path:
    """The folder that holds the original checkpoint."""
    return download_files(_REPOSITORY, _FILES, _REVISION).parent
