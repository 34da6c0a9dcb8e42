"""GGUF's metadata for the RoPE settings in a checkpoint's config.json."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxggml._quantizer.checkpoint.document import Document
from jaxggml.models._rope import yarn_gain

GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}

_TRAINED = "original_max_position_embeddings"
# Each kind of scaling reads some of these, and transformers reads the last three for none.
_HARMLESS = rf"""
    factor | {_TRAINED} | (low|high)_freq_factor | beta_(fast|slow) | attention_factor | truncate
    | mscale(_all_dim)? | attn_factor | extrapolation_factor | finetuned
"""


def read_rope(
    settings: Document,
    default: Mapping[str, Any] | None,
    theta: float,
    head_size: int,
    context: int,
) -> tuple[dict[str, Any], NDArray[np.float32] | None]:
    """The keys, and the divisors of the frequencies if there are any."""
    # Of the old name and the new, the old one wins, and only the absence of both is the default.
    default = default if settings.get("rope_parameters") is None else None
    name = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.within(name, default)
    for document in (settings, rope):
        document.expect("partial_rotary_factor", 1, None)
    theta = (rope if "rope_theta" in rope else settings).positive("rope_theta", theta)
    trained = settings.get(_TRAINED) or rope.get(_TRAINED) or context

    values: dict[str, Any] = {"rope.freq_base": theta}
    divisors = None
    match kind := rope.get("rope_type", rope.get("type", "default")):
        case "linear":
            values |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.positive("factor")}
        case "yarn":
            values |= {f"rope.scaling.{key}": v for key, v in _yarn(rope, trained, context).items()}
        case "llama3":
            divisors = _llama3_divisors(rope, theta, trained, head_size)
        case _ if kind != "default":
            raise ValueError(
                f"unsupported RoPE scaling {kind!r}: supported are linear, yarn, llama3"
            )
    rope.refuse_unread(_HARMLESS)
    return values, divisors


def _yarn(rope: Document, trained: int, context: int) -> dict[str, Any]:
    factor = context / trained if rope["factor"] is None else rope.positive("factor")
    values = {
        "type": "yarn",
        "factor": factor,
        "original_context_length": trained,
        "yarn_truncate": bool(rope.get("truncate", True)),
    }
    values |= {
        f"yarn_{name}": rope.positive(name) for name in ("beta_fast", "beta_slow") if rope.get(name)
    }
    # GGUF's readers apply YaRN's usual gain, and this factor on top.
    if rope.get("attention_factor") is not None:
        values["attn_factor"] = rope.positive("attention_factor") / yarn_gain(factor)
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (yarn_gain(factor, rope.positive(n)) for n in ("mscale", "mscale_all_dim"))
        values["attn_factor"] = above / below / yarn_gain(factor)
    return values


def _llama3_divisors(
    rope: Document, theta: float, trained: int, head_size: int
) -> NDArray[np.float32]:
    """Llama 3 slows down the pairs that turned only a few times within the trained length."""
    ramp = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if ramp[0] > ramp[1]:
        rope.refuse("low_freq_factor", "which is above high_freq_factor")
    turns = theta ** (-np.arange(0, head_size, 2) / head_size) * trained / math.tau
    return np.asarray(1 / np.interp(turns, ramp, [1 / rope.positive("factor"), 1]), np.float32)
