"""Whole language models from GGUF files, as pytrees and pure functions."""

from jaxggml.models._generate import generate, stream
from jaxggml.models._load import load

__all__ = ["generate", "load", "stream"]
