"""GGUF files in and out."""

from jaxggml._gguf.layout import GGUFError
from jaxggml._gguf.reader import GGUFFile, open_gguf
from jaxggml._gguf.writer import save_gguf

__all__ = ["GGUFError", "GGUFFile", "open_gguf", "save_gguf"]
