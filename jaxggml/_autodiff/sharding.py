"""A call on a mesh is differentiated as the `shard_map` that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.interpreters import ad

from jaxggml._autodiff import rules
from jaxggml._sharding.mapped import Mapped, mapped_p


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, mapped: Mapped, types: Any) -> Any:
    # With nothing split, an outer vmap may have taken every mesh axis and left shard_map none.
    function = mapped if any(map(any, mapped.in_specs)) else mapped.local
    return rules.to_jax(*rules.push(function, list(arrays), rules.from_jax(tangents)))


def _transpose(cotangents: Sequence[Any], *arrays: Any, mapped: Mapped, types: Any) -> list[Any]:
    return rules.transpose(mapped, cotangents, arrays)


ad.primitive_jvps[mapped_p] = _jvp
ad.primitive_transposes[mapped_p] = _transpose
