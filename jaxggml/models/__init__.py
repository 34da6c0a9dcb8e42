"""Whole language models from GGUF files, as pytrees and pure functions."""

from typing import TYPE_CHECKING

from jaxggml.models import _architectures, layers  # noqa: F401
from jaxggml.models._adapters.files import load_adapters, save_adapters
from jaxggml.models._adapters.pairs import init_adapters
from jaxggml.models._cache import Cache
from jaxggml.models._conversion import Conversion
from jaxggml.models._engine import Completion, Engine, Sampling
from jaxggml.models._generate import generate, score, stream
from jaxggml.models._load import load
from jaxggml.models._model import Model
from jaxggml.models._registry import register

if TYPE_CHECKING:
    from jaxggml.models._text.tokenizer import Tokenizer
del TYPE_CHECKING

__all__ = [
    "Cache",
    "Completion",
    "Conversion",
    "Engine",
    "Model",
    "Sampling",
    "Tokenizer",
    "generate",
    "init_adapters",
    "layers",
    "load",
    "load_adapters",
    "register",
    "save_adapters",
    "score",
    "stream",
]


def __getattr__(name: str) -> "type[Tokenizer]":
    if name != "Tokenizer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Imported on first use, because it needs the `generate` extra and `import jaxggml` must not.
    from jaxggml.models._text.tokenizer import Tokenizer

    return Tokenizer
