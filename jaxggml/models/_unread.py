"""The metadata that the decoder does not read. A key there must be known to change nothing."""

import re
from typing import Any

import numpy as np

from jaxggml.models._metadata import Metadata, refuse_unused
from jaxggml.models.layers import Source

# Under the architecture's name.
_HARMLESS = re.compile(
    r"""
    # Descriptions, and sizes that the tensors' shapes are checked for anyway.
    tensor_data_layout | vocab_size(_unpadded)? | rope\.scaling\.finetuned | feed_forward_length
    # The decoder has no layer norm, and these turn hidden states into something other than text.
    | attention\.layer_norm_epsilon | pooling_type | classifier\..*
    # Converters write these for models that lack the tensors. Spare tensors are refused.
    | ssm\..* | expert_shared_count | expert_group_used_count
    # For images and sound.
    | (vision|audio|mm)\..* | deepstack_mapping
    """,
    re.VERBOSE,
)
# Each of these does nothing in a model without experts, without a window, or without YaRN.
_OF_EXPERTS = re.compile(r"expert_(?!count$)\w+")
_OF_WINDOWS = re.compile(r"attention\.sliding_window_pattern|.*_swa")
_OF_YARN = re.compile(r"rope\.scaling\.yarn_\w+")
# The few keys elsewhere that change the arithmetic: rotated weights, and another activation.
_FOREIGN_PREFIXES = ("prism.hadamard.", "xielu.")


def refuse_unread(
    metadata: Metadata, source: Source, *, experts: bool, windows: bool, yarn: bool
) -> None:
    for name in ("attention.causal", "attention.rope_pattern"):
        source.expect(name, True)
    source.expect("embedding_length_out", source.width)
    lacking = {_OF_EXPERTS: not experts, _OF_WINDOWS: not windows, _OF_YARN: not yarn}
    idle = [_HARMLESS, *(pattern for pattern, is_idle in lacking.items() if is_idle)]

    def is_harmless(key: str) -> bool:
        name = key.removeprefix(source.key(""))
        return _is_off(metadata[key]) or any(pattern.fullmatch(name) for pattern in idle)

    refuse_unused("key", [key for key in metadata if key.startswith(_FOREIGN_PREFIXES)])
    refuse_unused("key", [key for key in source._unread if not is_harmless(key)])


def _is_off(value: Any) -> bool:
    """Zero and false are how GGUF files say that a model lacks a feature."""
    return isinstance(value, int | float | np.number | np.bool_) and not value
