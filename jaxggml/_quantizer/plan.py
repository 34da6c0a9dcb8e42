"""Gives each tensor of a model its type, before any is read."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxggml._core.qtype import FLOAT_DTYPES, QType, fitting
from jaxggml._gguf.layout import TensorInfo
from jaxggml._gguf.scales import scale_name, scale_problem
from jaxggml._quantizer.mixes import Mix, Place
from jaxggml._quantizer.tensor import Tensor

_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"
_ROLES = {
    "embedding": r"^(per_layer_)?token_embd\.",
    "q": r"attn_q\.",
    "k": r"attn_k\.",
    "v": r"attn_(v|qkv|kv_b)\.",
    "attention_output": r"attn_output\.",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}
# Matrices that are tiny, or that llama.cpp reads with operations that take only floats.
_KEPT = re.compile(
    r"_norm\.|ffn_gate_inp\.|ffn_gate_tid2eid|token_types|pos(ition)?_embd|rel_pos|attn_rel_b"
    r"|patch_(embd|merger)|conv1d|shortconv\.conv|time_mix_(first|[wvag]\d|decay_w|lerp)"
    r"|altup|laurel|per_layer_model_proj|indexer\.[kq]_proj|sam\.ne[ct]|codebook|code_embd"
    r"|engram_gate\.|conv2d_spatial|conv_dw|^a\.gen\.wav\.quant\."
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A mix, and what the command's options of the same names change about it."""

    mix: Mix
    pure: bool = False
    allow_requantize: bool = False
    leave_output_tensor: bool = False
    output_tensor_type: QType | None = None
    token_embedding_type: QType | None = None
    tensor_type: Sequence[tuple[re.Pattern[str], QType]] = ()


def plan(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, Any], recipe: Recipe, has_imatrix: bool
) -> dict[str, QType]:
    """The new types of the tensors that change."""
    places = _places(tensors, metadata, has_imatrix)
    for pattern, _ in recipe.tensor_type:
        if not any(map(pattern.search, places)):
            raise ValueError(f"--tensor-type {pattern.pattern} matches no weight matrix")
    changes = {}
    for name, place in places.items():
        tensor = tensors[name]
        qtype = _choose(name, tensor.shape[-1], place, recipe)
        if qtype == tensor.type_id or (name == _OUTPUT and recipe.leave_output_tensor):
            continue
        if tensor.type_id not in FLOAT_DTYPES and not recipe.allow_requantize:
            if tensor.type_id == QType.MXFP4:  # Models are trained in it, so it is the original.
                continue
            raise ValueError(
                f"{name} is {QType(tensor.type_id)} already, and quantizing it again adds to its "
                "error; start from the model's floats, or pass --allow-requantize"
            )
        changes[name] = qtype
    return changes


def _choose(name: str, columns: int, place: Place, recipe: Recipe) -> QType:
    asked = [
        recipe.token_embedding_type if name == _EMBEDDING else None,
        recipe.output_tensor_type if place.role == "head" else None,
        *(qtype for pattern, qtype in recipe.tensor_type if pattern.search(name)),
    ]
    qtype = next((qtype for qtype in asked if qtype is not None), None)
    if qtype is None:
        qtype = usual = QType(recipe.mix.usual)
        if not recipe.pure:
            is_ragged_head = place.role == "head" and columns % usual.block_size
            qtype = QType.Q8_0 if is_ragged_head else recipe.mix.format_at(place)
    return fitting(qtype, columns)


def _places(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, Any], has_imatrix: bool
) -> dict[str, Place]:
    """Of the weights that may be quantized."""

    def setting(name: str, default: int) -> int:
        value = metadata.get(f"{metadata.get('general.architecture')}.{name}", default)
        return int(np.max(value, initial=0))  # Some models have one for each layer.

    heads = setting("attention.head_count", 1)
    grouping = heads // max(setting("attention.head_count_kv", heads), 1)
    head = _OUTPUT if _OUTPUT in tensors else _EMBEDDING
    roles = {name: _role(name, head) for name in tensors if _is_matrix(name, tensors)}
    layers = {
        role: sorted({_layer(name) for name in roles if roles[name] == role})
        for role in set(roles.values())
    }
    return {
        name: Place(
            role,
            holds_experts=bool(re.search(r"_(ch)?exps\.", name)),
            layer=layers[role].index(_layer(name)),
            layers=len(layers[role]),
            queries_per_key=grouping,
            experts=setting("expert_count", 0),
            has_imatrix=has_imatrix,
        )
        for name, role in roles.items()
    }


def _is_matrix(name: str, tensors: Mapping[str, Tensor]) -> bool:
    tensor = tensors[name]
    has_rows = math.prod(tensor.shape[:-1]) > 1 and tensor.shape[-1] > 0
    if tensor.type_id in FLOAT_DTYPES and (scale := tensors.get(scale_name(name) or "")):
        infos = (TensorInfo(name, each.type_id, each.shape) for each in (tensor, scale))
        if scale_problem(*infos):  # Blocks would take that tensor for their scale.
            return False
    is_real = tensor.type_id in set(QType)
    return has_rows and is_real and name.endswith(".weight") and not _KEPT.search(name)


def _role(name: str, head: str) -> str:
    if name == head:
        return "head"
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), "")


def _layer(name: str) -> int:
    match = re.match(r"blk\.(\d+)\.", name)
    return int(match[1]) if match else 0
