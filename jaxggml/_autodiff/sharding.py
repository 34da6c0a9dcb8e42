"""A call on a mesh is differentiated as the `shard_map` that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jaxggml._autodiff import rules
from jaxggml._sharding.mapped import Mapped, mapped_p


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, mapped: Mapped, types: Any) -> Any:
    # With nothing split, an outer vmap may have taken every mesh axis and left shard_map none.
    function = mapped if any(map(any, mapped.in_specs)) else mapped.local
    return rules.to_jax(*rules.push(function, list(arrays), rules.from_jax(tangents)))


def _transpose(cotangents: Sequence[Any], *arrays: Any, mapped: Mapped, types: Any) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(arrays) if ad.is_undefined_primal(x)}

    def function(given: dict[int, jax.Array]) -> list[jax.Array]:
        return mapped(*(given.get(i, x) for i, x in enumerate(arrays)))

    (results,) = jax.linear_transpose(function, linear)(list(map(ad.instantiate_zeros, cotangents)))
    return [results.get(i) for i in range(len(arrays))]


ad.primitive_jvps[mapped_p] = _jvp
ad.primitive_transposes[mapped_p] = _transpose
