"""A checkpoint's tensors under GGUF's names, and in its layouts."""

import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from jaxggml import QType
from jaxggml._quantizer.checkpoint.config import Model
from jaxggml._quantizer.tensor import Tensor
from jaxggml.models import Conversion
from jaxggml.models._conversion import names
from jaxggml.models._conversion.stored import Array, Stored

_EMBEDDINGS, _HEAD = "token_embd.weight", "output.weight"


def gguf_tensors(stored: Mapping[str, Stored], model: Model) -> dict[str, Tensor]:
    """A tensor that GGUF has no name for keeps its own, which the architecture then refuses."""
    conversion, tensors = model.conversion, dict[str, Tensor]()
    for name, tensor in _renamed(_with_mxfp4_joined(stored), conversion):
        if tensors.setdefault(name, tensor) is not tensor:
            raise ValueError(f"the checkpoint has two tensors for {name}")
    _tie(tensors, model.is_tied)
    _check_expected(tensors, conversion)
    for name, vector in conversion.tensors.items():
        tensors[name] = _as_tensor(name, Stored(vector.shape, "F32", vector.copy))
    return tensors


def _tie(tensors: dict[str, Tensor], is_tied: bool | None) -> None:
    """As in transformers, a head that differs from the embeddings is not tied to them."""
    if is_tied is False and _HEAD not in tensors:
        raise ValueError("the checkpoint has no lm_head.weight, and tie_word_embeddings is false")
    if is_tied and _HEAD in tensors:
        head = tensors.pop(_HEAD)
        embeddings = tensors.setdefault(_EMBEDDINGS, head)
        if not all(map(np.array_equal, head.matrices(), embeddings.matrices())):
            tensors[_HEAD] = head


def _check_expected(tensors: Iterable[str], conversion: Conversion) -> None:
    """An architecture takes any bias that a file has, but transformers only config.json's."""
    present = set(tensors)
    stems = (n.removesuffix(".weight") for n in {*present, _HEAD} if n.endswith(".weight"))
    expected = {f"{stem}.bias": stem.rpartition(".")[2] in conversion.biases for stem in stems}
    for name, is_wanted in sorted((expected | conversion.expected).items()):
        if is_wanted and name not in present:
            raise ValueError(f"config.json implies the tensor {name}, which is not there")
        if name in present and not is_wanted:
            raise ValueError(f"config.json has no use for the tensor {name}")


def _renamed(stored: Mapping[str, Stored], conversion: Conversion) -> Iterator[tuple[str, Tensor]]:
    ignored = re.compile("|".join(conversion.ignored))
    experts = conversion.keys.get("expert_count", 0)
    for original, tensor in stored.items():
        if ignored.fullmatch(names.without_owners(original)):
            continue
        block, short = names.in_block(original)
        if (expert := names.one_expert(short)) and expert[0] < experts:
            if expert[0] == 0:
                name = block + expert[1]
                yield name, _stack_of_experts(name, original, stored, experts)
            elif original.replace(f".experts.{expert[0]}.", ".experts.0.") not in stored:
                yield original, _as_tensor(original, tensor)
        elif (own := names.gguf_name(short, conversion)) is None:
            yield original, _as_tensor(original, tensor)
        else:
            for name, piece in names.changed(own, tensor, conversion).items():
                yield block + name, _as_tensor(block + name, piece)


def _as_tensor(name: str, stored: Stored) -> Tensor:
    if stored.dtype not in ("F32", "F16", "BF16", "MXFP4"):
        raise ValueError(f"{name} has the type {stored.dtype}; supported are F32, F16 and BF16")
    # llama.cpp adds and multiplies by these in float32 alone, and routers are too small to save on.
    widened = len(stored.shape) < 2 or bool(re.search(r"\.bias$|ffn_gate_inp|conv1d", name))

    def matrices() -> Array:
        values = np.atleast_2d(stored.read())
        values = values if values.ndim > 2 else values[None]
        return values.astype(np.float32) if widened else values

    return Tensor(stored.shape, QType("F32" if widened else stored.dtype), matrices)


def _stack_of_experts(name: str, first: str, stored: Mapping[str, Stored], count: int) -> Tensor:
    originals = (first.replace(".experts.0.", f".experts.{i}.") for i in range(count))
    experts = [_as_tensor(name, stored[original]) for original in originals]
    if len({(expert.shape, expert.type_id) for expert in experts}) != 1:
        raise ValueError(f"the experts of {name} differ in shape or type")
    shape, type_id, _ = experts[0]
    return Tensor((count, *shape), type_id, lambda: (m for e in experts for m in e.matrices()))


def _with_mxfp4_joined(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """`X_blocks` and `X_scales` become `X`."""
    joined = dict(stored)
    for stem in (name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")):
        if stem in stored:
            raise ValueError(f"the checkpoint has two tensors for {stem}")
        joined[stem] = _mxfp4(joined.pop(f"{stem}_blocks"), joined.pop(f"{stem}_scales"))
    return joined


def _mxfp4(codes: Stored, exponents: Stored) -> Stored:
    """The checkpoint has neighbours in one byte, where ggml has values 16 apart."""
    *leading, blocks = exponents.shape
    if (codes.shape, codes.dtype, exponents.dtype) != ((*exponents.shape, 16), "U8", "U8"):
        raise ValueError(f"MXFP4 codes of shape {codes.shape} do not fit {exponents.shape} scales")

    def read() -> Array:
        pairs = codes.read()
        early, late = pairs[..., :8], pairs[..., 8:]
        out = np.empty((*exponents.shape, QType.MXFP4.block_bytes), np.uint8)
        out[..., 0] = exponents.read()
        out[..., 1::2] = early & 15 | late << 4
        out[..., 2::2] = early >> 4 | late & 0xF0
        return out.reshape(*leading, -1)

    return Stored((*leading, 32 * blocks), "MXFP4", read)
