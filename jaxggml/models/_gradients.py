"""Differentiating through an F16 cache, whose own type would lose small gradients.

A loss that is a mean over many tokens gives each key a gradient below 6e-8, which is zero in
float16. So the derivative is that of the same layers on a float32 copy of the cache.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxggml._core import derivatives

# Takes the caches and any other operands, and gives a result and the new caches.
Forward = Callable[..., tuple[Any, Any]]


def with_wide_gradients(forward: Forward) -> Forward:
    def widened(caches: Any, *others: Any) -> tuple[Any, Any]:
        wide = jax.tree.map(lambda x: x.astype(jnp.float32) if _is_half(x) else x, caches)
        result, wide = forward(wide, *others)
        return result, jax.tree.map(lambda new, old: new.astype(old.dtype), wide, caches)

    def jvp(operands: Any, tangents: Any) -> tuple[Any, Any]:
        if any(
            _is_half(t) and not isinstance(t, SymbolicZero) for t in jax.tree.leaves(tangents[0])
        ):
            raise TypeError(
                "gradients would be lost on their way from one call of the model to another "
                "through an F16 cache; make it with key_type and value_type 'F32' or 'BF16', or "
                "pass it through jax.lax.stop_gradient"
            )
        leaves, tree = derivatives.flatten(tangents)
        results, slopes = derivatives.push(
            widened, operands, tree.unflatten(derivatives.from_jax(leaves))
        )

        def or_zero(result: jax.Array, slope: jax.Array | None) -> Any:
            return SymbolicZero(jax.typeof(result).to_tangent_aval()) if slope is None else slope

        return results, jax.tree.map(or_zero, results, slopes)

    custom = jax.custom_jvp(forward)
    custom.defjvp(jvp, symbolic_zeros=True)

    def call(caches: Any, *others: Any) -> tuple[Any, Any]:
        return (custom if any(map(_is_half, jax.tree.leaves(caches))) else forward)(caches, *others)

    return call


def _is_half(x: Any) -> bool:
    return bool(x.dtype == jnp.float16)
