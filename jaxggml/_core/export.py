"""What `jax.export` needs to know of the kernels and of `QuantizedArray`."""

from __future__ import annotations

import json

import jax
from jax.export import DisabledSafetyCheck

from jaxggml._core import native
from jaxggml._core.array import QuantizedArray
from jaxggml._core.qtype import QType


def export_checks() -> list[DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts jaxggml's native calls.

    The exported program then needs the same version of jaxggml, imported, wherever it runs.
    """
    return [DisabledSafetyCheck.custom_call(target) for target in native.targets()]


def _serialize(static: tuple[QType, bool]) -> bytes:
    qtype, transposed = static
    return json.dumps([qtype.name, transposed]).encode()


def _deserialize(text: bytes) -> tuple[QType, bool]:
    name, transposed = json.loads(text)
    return QType(name), transposed


jax.export.register_pytree_node_serialization(
    QuantizedArray,
    serialized_name="jaxggml.QuantizedArray",
    serialize_auxdata=_serialize,
    deserialize_auxdata=_deserialize,
)
