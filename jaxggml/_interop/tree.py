"""`quantize_tree`: quantizes a model's parameters along the axes that its products sum over."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, keystr

from jaxggml._array import QuantizedArray
from jaxggml._interop.kernel import QuantizedKernel, is_quantized
from jaxggml._ops.quantize import quantize
from jaxggml._qtype import QType

Tree = TypeVar("Tree")
Choice = QType | str | tuple[QType | str, int | Sequence[int]] | None
Shapes = Mapping[str, tuple[int, ...]]

_HEADS = ("query", "key", "value", "out")
_ERRORS = (ValueError, TypeError, NotImplementedError)


def quantize_tree(tree: Tree, rule: QType | str | Callable[[str, Any], Choice]) -> Tree:
    """`tree` with some of its float arrays quantized, each keeping its shape, for `quantized`.

    Blocks run along the axes that a layer sums over: the inputs of a Flax `kernel`, which is
    `(in, out)` or has an axis of heads, and the last axis of anything else.

    Args:
        tree: Any pytree, such as a Flax or Equinox model, or its parameters.
        rule: A format for each `kernel`, `weight` and `embedding` that is a matrix or a stack of
            them, and whose blocks fit. Or a function that takes each float array's path, such as
            "layers/0/up/kernel", and its value, and gives None, a format, or a format and the axes
            that are summed over.
    """
    qtype = None if callable(rule) else _as_qtype(rule)
    classes: dict[str, str] = {}

    def note_class(path: tuple[Any, ...], node: Any) -> bool:
        classes[_name(path)] = type(node).__name__
        return is_quantized(node)

    named, structure = jax.tree.flatten_with_path(tree, note_class, is_leaf_takes_path=True)
    pairs = [(_name(path), leaf) for path, leaf in named]
    shapes = {name: leaf.shape for name, leaf in pairs if hasattr(leaf, "shape")}

    def choose(name: str, leaf: Any) -> Choice:
        if not isinstance(leaf, jax.Array | np.ndarray):
            return None
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return None
        if callable(rule):
            return rule(name, leaf)
        assert qtype is not None
        return qtype if _is_matrix(name, shapes, classes) and _fits(qtype, name, shapes) else None

    choices = [choose(name, leaf) for name, leaf in pairs]
    if qtype is not None and all(choice is None for choice in choices):
        raise ValueError(
            "quantize_tree: found no float kernel, weight or embedding whose inputs fill blocks of "
            f"{qtype.block_size} values for {qtype}; for arrays of other names, pass a function"
        )
    result: Tree = jax.tree.unflatten(
        structure,
        [
            leaf if choice is None else _convert(name, leaf, choice, shapes)
            for (name, leaf), choice in zip(pairs, choices, strict=True)
        ],
    )
    return result


def _convert(name: str, x: Any, choice: Any, shapes: Shapes) -> Any:
    try:
        qtype, axes = choice if isinstance(choice, tuple) else (choice, _summed(name, shapes))
        return _quantize(x, _as_qtype(qtype), axes)
    except _ERRORS as error:
        kind = next(kind for kind in _ERRORS if isinstance(error, kind))
        raise kind(f"quantize_tree: {name} of shape {x.shape}: {error}") from None


def _name(path: tuple[Any, ...]) -> str:
    if len(path) > 1 and path[-1] == GetAttrKey("value"):  # Flax's box around an array.
        path = path[:-1]
    return keystr(path, simple=True, separator="/")


def _as_qtype(qtype: QType | str) -> QType:
    if isinstance(qtype, bool):  # QType would take it for the id of F32 or F16.
        raise TypeError(f"the rule must give a format or None, got {qtype}")
    return QType(qtype)


def _has_heads(name: str, shapes: Shapes) -> bool:
    """Whether it is a kernel of Flax's attention. Only its siblings tell it from a stack."""
    *parents, layer, last = ["", *name.split("/")]
    query, out = (shapes.get("/".join([*parents, n, last])[1:], ()) for n in ("query", "out"))
    return layer in _HEADS and last == "kernel" and len(query) > 2 and query[-2:] == out[-3:-1]


def _summed(name: str, shapes: Shapes) -> tuple[int, ...]:
    if _has_heads(name, shapes):
        return (-3, -2) if name.split("/")[-2] == "out" else (-3,)
    return (-2,) if name.split("/")[-1] == "kernel" and len(shapes[name]) > 1 else (-1,)


def _is_matrix(name: str, shapes: Shapes, classes: Mapping[str, str]) -> bool:
    """Whether it is a matrix, or a stack of them. Shapes alone cannot rule out stacked norms."""
    layer, _, last = name.rpartition("/")
    kind = f"{layer.rpartition('/')[2]} {classes.get(layer, '')}".lower()
    if last not in ("kernel", "weight", "embedding") or "norm" in kind or "conv" in kind:
        return False
    return 2 <= len(shapes[name]) <= 3 + _has_heads(name, shapes)


def _fits(qtype: QType, name: str, shapes: Shapes) -> bool:
    return math.prod(shapes[name][axis] for axis in _summed(name, shapes)) % qtype.block_size == 0


def _quantize(x: Any, qtype: QType, axes: int | Sequence[int]) -> Any:
    if not qtype.is_quantized:
        return quantize(x, qtype)
    summed = np.lib.array_utils.normalize_axis_tuple(axes, x.ndim)
    if not summed or summed != tuple(range(summed[0], summed[-1] + 1)):
        raise ValueError(f"the axes that are summed over must be consecutive, got {axes}")
    if summed == (x.ndim - 1,):
        return quantize(x, qtype)
    first, end = summed[0], summed[-1] + 1
    in_shape, out_shape = x.shape[first:end], x.shape[end:]
    if (size := math.prod(in_shape)) % qtype.block_size:
        raise ValueError(f"its {size} inputs are not a multiple of {qtype}'s {qtype.block_size}")
    matrix = quantize(x.reshape(*x.shape[:first], size, math.prod(out_shape)).mT, qtype)
    assert isinstance(matrix, QuantizedArray)
    if len(in_shape) == len(out_shape) == 1:
        return matrix.mT
    return QuantizedKernel(matrix, in_shape, out_shape)
