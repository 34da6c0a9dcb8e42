"""`fuse`: reads a function as native calls, rewrites those, and joins them into sequences."""

from jaxggml._fuse.transformation import fuse

__all__ = ["fuse"]
