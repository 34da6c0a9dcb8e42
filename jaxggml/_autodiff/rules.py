"""Connects rules on pytrees to JAX's differentiation.

A tree of tangents has the structure of its operands, with None for each leaf that does not move.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxggml._ops.primitive import OPERATIONS, Operation

# Takes the operands, their tangents and the keywords, and gives the result and its tangent.
Rule = Callable[..., tuple[Any, Any]]


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose structure has no type that mypy can read."""
    return jax.tree.flatten(tree)


def push(function: Callable[..., Any], operands: Any, tangents: Any) -> tuple[Any, Any]:
    """`jax.jvp`, except that zeros stay None, so that constant parts cost nothing."""
    leaves, tree = flatten(operands)
    moving = {i: t for i, t in enumerate(tree.flatten_up_to(tangents)) if t is not None}
    moves: list[bool] = []

    def of_moving(moved: dict[int, jax.Array]) -> Any:
        result = function(*tree.unflatten([moved.get(i, x) for i, x in enumerate(leaves)]))
        moves.extend(
            isinstance(y, ad.JVPTracer) and jnp.issubdtype(y.dtype, jnp.inexact)
            for y in jax.tree.leaves(result)
        )
        return result

    result, tangent = jax.jvp(of_moving, [{i: leaves[i] for i in moving}], [moving])
    slopes, structure = flatten(tangent)
    kept = [slope if moved else None for slope, moved in zip(slopes, moves, strict=True)]
    return result, structure.unflatten(kept)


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


def _primitive_of(operation: Operation[Any]) -> Primitive:
    return next(primitive for primitive, owner in OPERATIONS.items() if owner is operation)


def define(operation: Operation[Any], rule: Rule) -> None:
    def jvp(leaves: Sequence[Any], tangents: Sequence[Any], *, tree: Any, **static: Any) -> Any:
        return to_jax(*rule(tree.unflatten(leaves), tree.unflatten(from_jax(tangents)), **static))

    ad.primitive_jvps[_primitive_of(operation)] = jvp


def define_like(operation: Operation[Any], form: Callable[..., Any]) -> None:
    """The result comes from the kernels, and its tangent from `form`, which JAX differentiates."""

    def rule(operands: Any, tangents: Any, **static: Any) -> tuple[Any, Any]:
        _, tangent = push(functools.partial(form, **static), operands, tangents)
        return operation(*operands, **static), tangent

    define(operation, rule)


def define_custom(function: jax.custom_jvp[jax.Array], form: Callable[..., jax.Array]) -> None:
    """Differentiates `form` in place of `function`, whose static arguments come last."""

    def jvp(*arguments: Any) -> tuple[jax.Array, jax.Array]:
        *static, operands, tangents = arguments
        leaves, tree = flatten(tangents)
        y, dy = push(lambda *xs: form(*xs, *static), operands, tree.unflatten(from_jax(leaves)))
        return y, jnp.zeros_like(y) if dy is None else dy

    function.defjvp(jvp, symbolic_zeros=True)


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


def is_type(operand: Any) -> bool:
    return isinstance(operand, jax.core.ShapedArray)


def define_transpose(operation: Operation[Any], rule: Callable[..., jax.Array]) -> None:
    """`rule(cotangent, *operands)` gets only the type of the operand that it is linear in.

    It gives that operand's cotangent, in any float type. None of the arrays is empty.
    """

    def transpose(cotangents: Sequence[Any], *leaves: Any, tree: Any, **static: Any) -> list[Any]:
        (cotangent,), linear = cotangents, list(map(ad.is_undefined_primal, leaves))
        if sum(linear) != 1:
            raise TypeError(f"{_primitive_of(operation)} is linear in one operand at a time")
        given = [leaf.aval if mark else leaf for leaf, mark in zip(leaves, linear, strict=True)]
        if isinstance(cotangent, ad.Zero) or any(0 in x.shape for x in (cotangent, *given)):
            return [None] * len(leaves)
        result = rule(cotangent, *tree.unflatten(given), **static)
        return [result.astype(x.dtype) if is_type(x) else None for x in given]

    ad.primitive_transposes[_primitive_of(operation)] = transpose
