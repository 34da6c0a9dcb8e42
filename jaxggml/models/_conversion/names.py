"""From a checkpoint's name for a tensor to GGUF's, and to GGUF's layout."""

import re

from jaxggml.models._conversion import Conversion
from jaxggml.models._conversion.stored import Stored

# The encoders of images and sound, which are left out.
OTHER_MEDIA = r"(visual|(vision|audio)_tower|multi_modal_projector|embed_(vision|audio))\..*"

_OWNERS = re.compile(r"^((model|language_model)\.)*")  # Checkpoints without a head lack these.
_LAYER = re.compile(r"layers\.(\d+)\.(.*)")
_ONE_EXPERT = re.compile(r"\w+\.experts\.(\d+)\.(\w+)\.weight")
_EXPERTS_OWNER = re.compile(r"^\w+\.(?=experts\.)")
_EXPERT_PARTS = {"w1": "gate", "w2": "down", "w3": "up"}  # Mixtral's names.


def without_owners(name: str) -> str:
    return _OWNERS.sub("", name)


def in_block(name: str) -> tuple[str, str]:
    """GGUF's prefix for the tensor's layer, if it has one, and the rest of its name."""
    layer = _LAYER.fullmatch(short := without_owners(name))
    return (f"blk.{layer[1]}.", layer[2]) if layer else ("", short)


def one_expert(short: str) -> tuple[int, str] | None:
    """If it is the matrix of a single expert: that one's number, and GGUF's name for the stack."""
    if not (expert := _ONE_EXPERT.fullmatch(short)):
        return None
    part = _EXPERT_PARTS.get(expert[2], expert[2].removesuffix("_proj"))
    return int(expert[1]), f"ffn_{part}_exps.weight"


def gguf_name(short: str, conversion: Conversion) -> str | None:
    name, names = _EXPERTS_OWNER.sub("", short), conversion.names
    stem, _, ending = name.rpartition(".")
    if stem in names and ending in ("weight", "bias"):
        return f"{names[stem]}.{ending}"
    return names.get(name)


def changed(name: str, tensor: Stored, conversion: Conversion) -> dict[str, Stored]:
    """What the tensor becomes, by the names that `gguf_name` gives."""
    for pattern, change in reversed(conversion.changes.items()):
        if re.fullmatch(pattern, name):
            return {name: new} if isinstance(new := change(tensor), Stored) else new
    return {name: tensor}
