"""The former names of what is now in `jaxggml.testing` and `cases`."""

from cases import CACHE_TYPES, ENCODED, GLUS

from jaxggml.testing import assert_nmse
from jaxggml.testing._blocks import FLOATS, FORMATS, block_sizes, decode, random_blocks
from jaxggml.testing.reference import glu
from jaxggml.testing.reference import mul_mat_id as routed

__all__ = [
    "CACHE_TYPES",
    "ENCODED",
    "FLOATS",
    "FORMATS",
    "GLUS",
    "assert_nmse",
    "block_sizes",
    "decode",
    "glu",
    "random_blocks",
    "routed",
]
