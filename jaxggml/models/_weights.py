"""Brings a model's tensors into the form, and onto the devices, that its architecture wants."""

import math
from collections.abc import Callable, Iterable

import jax

from jaxggml import QuantizedArray, dequantize
from jaxggml._core.sharding import placement
from jaxggml.models._parallel import Parallel, move
from jaxggml.models._structure import Structure
from jaxggml.models.layers._source import Weight


def prepared_weights(
    structure: Structure,
    parallel: Parallel | None,
    names: Iterable[str],
    read: Callable[[str], Weight],
) -> dict[str, Weight]:
    """Reads each of the `names` once. A merged matrix gives way to its parts."""
    record, weights = structure.record, {}
    rows: dict[str, dict[str, slice]] = {}
    for part, (whole, first) in record.parts.items():
        rows.setdefault(whole, {})[part] = slice(first, first + record.uses[part].shape[0])
    gone = {whole.removesuffix(".weight") + ".input_scale" for whole in rows}
    for name in names:
        tensor = read(name)
        pieces = {part: tensor[own] for part, own in rows.get(name, {}).items()}
        for own, piece in (pieces or ({} if name in gone else {name: tensor})).items():
            weights[own] = _prepared(structure, parallel, own, piece)
    return weights


def _prepared(structure: Structure, parallel: Parallel | None, name: str, tensor: Weight) -> Weight:
    if use := structure.record.uses.get(name):
        if not isinstance(tensor, QuantizedArray) and tensor.dtype.kind in "iub":
            raise ValueError(f"{name} must hold floats, not {tensor.dtype}")
        if use.is_float32 and (isinstance(tensor, QuantizedArray) or tensor.dtype != "float32"):
            tensor = dequantize(tensor)
        if not isinstance(tensor, QuantizedArray) and tensor.shape != use.shape:
            tensor = tensor.reshape(use.shape)
        if name.endswith((".k_scale", ".v_scale")):
            _check_scale(name, tensor)
    return placed(name, tensor, structure.sharding(parallel, name)) if parallel else tensor


def _check_scale(name: str, scale: Weight) -> None:
    is_known = isinstance(scale, jax.Array) and not isinstance(scale, jax.core.Tracer)
    if is_known and not 0 < (value := dequantize(scale).item()) < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value}")


def placed(name: str, tensor: Weight, sharding: jax.sharding.NamedSharding) -> Weight:
    qtype = tensor.qtype if isinstance(tensor, QuantizedArray) else None
    placement.check(f"the tensor {name!r}", tensor.shape, qtype, sharding)

    def place(leaf: jax.Array) -> jax.Array:
        return move(leaf, placement.of_scale(sharding, leaf.shape))

    result: Weight = jax.tree.map(place, tensor)
    return result
