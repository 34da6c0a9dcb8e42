"""Continuous batching over a pool of pages."""

from jaxggml.models._engine.completion import Completion
from jaxggml.models._engine.engine import Engine
from jaxggml.models._engine.sampling import Sampling

__all__ = ["Completion", "Engine", "Sampling"]
