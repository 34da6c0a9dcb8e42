"""Running the operations on operands that are split across a mesh."""

from jaxggml._sharding import placement, rules
from jaxggml._sharding.gathers import warning_of_gathers
from jaxggml._sharding.mapped import over_batch, vary_together
from jaxggml._sharding.partition import sharded, whole

__all__ = [
    "over_batch",
    "placement",
    "rules",
    "sharded",
    "vary_together",
    "warning_of_gathers",
    "whole",
]
