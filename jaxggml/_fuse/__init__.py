"""`fuse`: reads a function as steps, merges them, and joins them into plans."""

from jaxggml._fuse.explain import explain
from jaxggml._fuse.transformation import fuse

__all__ = ["explain", "fuse"]
