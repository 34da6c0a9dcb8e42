"""GGUF's metadata for the RoPE settings in a checkpoint's config.json."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxggml.models._conversion.document import Document
from jaxggml.models.layers import yarn_gain

_TRAINED = "original_max_position_embeddings"
# Each kind of scaling reads some of these, and transformers reads the last three for none.
HARMLESS = rf"""
    factor | {_TRAINED} | (low|high)_freq_factor | beta_(fast|slow) | attention_factor | truncate
    | mscale(_all_dim)? | attn_factor | extrapolation_factor | finetuned
"""


def read_rope(
    settings: Document,
    rope: Document,
    theta: float,
    columns: int,
    context: int,
    usual_gain: Callable[[float], float],
) -> tuple[dict[str, Any], NDArray[np.float32] | None]:
    """The keys, and the divisors of the frequencies if there are any."""
    theta = (rope if "rope_theta" in rope else settings).positive("rope_theta", theta)
    trained = settings.get(_TRAINED) or rope.get(_TRAINED) or context

    values: dict[str, Any] = {"rope.freq_base": theta, "rope.dimension_count": columns}
    divisors = None
    match kind := rope.get("rope_type", rope.get("type", "default")):
        case "linear":
            values |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.positive("factor")}
        case "yarn":
            yarn = _yarn(rope, trained, context, usual_gain)
            values |= {f"rope.scaling.{key}": value for key, value in yarn.items()}
        case "llama3":
            divisors = _llama3_divisors(rope, theta, trained, columns)
        case _ if kind != "default":
            raise ValueError(
                f"unsupported RoPE scaling {kind!r}: supported are linear, yarn, llama3"
            )
    return values, divisors


def _yarn(
    rope: Document, trained: int, context: int, usual_gain: Callable[[float], float]
) -> dict[str, Any]:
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
    gain = yarn_gain(factor)
    if rope.get("attention_factor") is not None:
        gain = rope.positive("attention_factor")
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (yarn_gain(factor, rope.positive(n)) for n in ("mscale", "mscale_all_dim"))
        gain = above / below
    # GGUF's readers apply the architecture's usual gain, and this factor on top.
    return values | (
        {} if gain == usual_gain(factor) else {"attn_factor": gain / usual_gain(factor)}
    )


def _llama3_divisors(
    rope: Document, theta: float, trained: int, head_size: int
) -> NDArray[np.float32]:
    """Llama 3 slows down the pairs that turned only a few times within the trained length."""
    ramp = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if ramp[0] > ramp[1]:
        rope.refuse("low_freq_factor", "which is above high_freq_factor")
    turns = theta ** (-np.arange(0, head_size, 2) / head_size) * trained / math.tau
    return np.asarray(1 / np.interp(turns, ramp, [1 / rope.positive("factor"), 1]), np.float32)
