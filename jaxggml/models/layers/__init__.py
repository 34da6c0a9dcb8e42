"""The layers that architectures are made of, the built-in ones included.

An architecture is a function from a `Source` to a `Decoder`. It only wires tensors together: it
runs on their shapes alone to check a file, and again each time that the model is traced.

The layers are named tuples. Each has a `read`, which takes it from a file under GGUF's usual names,
and `_replace` then changes any of its fields.
"""

from jaxggml.models.layers._attention import Attention, SharedAttention, read_window
from jaxggml.models.layers._basic import Linear, Norm
from jaxggml.models.layers._decoder import Block, Decoder
from jaxggml.models.layers._delta_net import DeltaNet
from jaxggml.models.layers._experts import Experts
from jaxggml.models.layers._latent import LatentAttention
from jaxggml.models.layers._mlp import Mlp
from jaxggml.models.layers._rope import Rope, yarn_gain
from jaxggml.models.layers._source import Source
from jaxggml.models.layers._states import CacheRequest, KeyValues, Recurrent, Window, append
from jaxggml.models.layers._step import Step

__all__ = [
    "Attention",
    "Block",
    "CacheRequest",
    "Decoder",
    "DeltaNet",
    "Experts",
    "KeyValues",
    "LatentAttention",
    "Linear",
    "Mlp",
    "Norm",
    "Recurrent",
    "Rope",
    "SharedAttention",
    "Source",
    "Step",
    "Window",
    "append",
    "read_window",
    "yarn_gain",
]
