"""Connects rules on pytrees to JAX's differentiation.

A tree of tangents has the structure of its operands, with None for each leaf that does not move.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose structure has no type that mypy can read."""
    return jax.tree.flatten(tree)


def push(function: Callable[..., Any], operands: Any, tangents: Any) -> tuple[Any, Any]:
    """`jax.jvp`, except that zeros stay None, so that constant parts cost nothing."""
    leaves, tree = flatten(operands)
    moving = {i: t for i, t in enumerate(tree.flatten_up_to(tangents)) if t is not None}
    zeros: set[int] = set()

    def of_moving(moved: dict[int, jax.Array]) -> Any:
        result = function(*tree.unflatten([moved.get(i, x) for i, x in enumerate(leaves)]))
        zeros.update(_constant_ones(jax.tree.leaves(result), moved))
        return result

    result, tangent = jax.jvp(of_moving, [{i: leaves[i] for i in moving}], [moving])
    slopes, structure = flatten(tangent)
    kept = [None if i in zeros or not moving else t for i, t in enumerate(from_jax(slopes))]
    return result, structure.unflatten(kept)


def _constant_ones(values: list[Any], moved: Any) -> list[int]:
    """The positions of the values whose tangents JAX knows to be zero, under `jax.jvp`.

    A custom rule is shown those as symbolic zeros. If JAX ever stopped calling it, none would be
    found, which costs time but gives no wrong derivative.
    """
    floats = {
        i: y for i, y in enumerate(values) if jnp.issubdtype(jax.typeof(y).dtype, jnp.inexact)
    }
    found: list[int] = []

    def rule(primals: Any, tangents: Any) -> tuple[tuple[()], tuple[()]]:
        found.extend(i for i, t in tangents[0].items() if isinstance(t, SymbolicZero))
        return (), ()

    probe = jax.custom_jvp(lambda floats, moved: ())
    probe.defjvp(rule, symbolic_zeros=True)
    probe(floats, moved)  # With `moved`, the rule is called even if no value moves.
    return found


def from_jax(tangents: Sequence[Any]) -> list[Any]:
    """None in place of each zero. Some of JAX's rules spell out those of integers."""
    return [
        None if isinstance(t, ad.Zero | SymbolicZero) or t.dtype == jax.dtypes.float0 else t
        for t in tangents
    ]


def to_jax(result: Any, tangent: Any) -> tuple[list[jax.Array], list[Any]]:
    """What a primitive's JVP rule returns."""
    leaves, tree = flatten(result)
    return leaves, [
        ad.Zero(jax.typeof(leaf).to_tangent_aval()) if slope is None else slope
        for leaf, slope in zip(leaves, tree.flatten_up_to(tangent), strict=True)
    ]


def transpose(
    function: Callable[..., list[jax.Array]], cotangents: Sequence[Any], operands: Sequence[Any]
) -> list[Any]:
    """The transpose rule of a primitive that stands for `function`."""
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def of_linear(given: dict[int, jax.Array]) -> list[jax.Array]:
        return function(*(given.get(i, x) for i, x in enumerate(operands)))

    (results,) = jax.linear_transpose(of_linear, linear)(
        list(map(ad.instantiate_zeros, cotangents))
    )
    return [results.get(i) for i in range(len(operands))]


def of_last_operands(
    call: Any, tangents: Sequence[Any], cotangents: Sequence[jax.Array]
) -> list[jax.Array | None]:
    """An entry for each array of a call that ends in these optional `tangents`."""
    last = [y for tangent, y in zip(tangents, cotangents, strict=True) if tangent is not None]
    return [*[None] * (len(jax.tree.leaves(call)) - len(last)), *last]


def is_type(operand: Any) -> bool:
    """In a transpose rule, whether `operand` is the one that the call is linear in."""
    return isinstance(operand, jax.core.ShapedArray)
