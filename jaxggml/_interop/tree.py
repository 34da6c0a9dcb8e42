"""`quantize_tree`: quantizes a model's parameters along the axes that its products sum over."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, keystr

from jaxggml._core.array import QuantizedArray
from jaxggml._core.qtype import QType, fitting
from jaxggml._interop.boxes import is_box, with_stored_axes
from jaxggml._interop.kernel import QuantizedKernel, is_quantized
from jaxggml._ops.quantize import quantize

Tree = TypeVar("Tree")
Choice = QType | str | tuple[QType | str, int | Sequence[int]] | None

_HEADS = ("query", "key", "value", "out")
_ERRORS = (ValueError, TypeError, NotImplementedError)


def quantize_tree(tree: Tree, rule: QType | str | Callable[[str, Any], Choice]) -> Tree:
    """`tree` with some of its float arrays quantized, each keeping its shape, for `quantized`.

    Blocks run along the axes that a layer sums over: the inputs of a Flax `kernel`, which is
    `(in, out)` or has an axis of heads, and the last axis of anything else.

    Args:
        tree: Any pytree, such as a Flax or Equinox model, or its parameters.
        rule: A format for each `kernel`, `weight` and `embedding` that is a matrix or a stack of
            them; where its blocks do not fit, llama.cpp's fallback with blocks of 32 stands in. Or
            a function that takes each float array's path, such as "layers/0/up/kernel", and its
            value, and gives None, a format, or a format and the axes that are summed over.
    """
    qtype = None if callable(rule) else _as_qtype(rule)
    nodes: dict[str, Any] = {}

    def note(path: tuple[Any, ...], node: Any) -> bool:
        nodes.setdefault(_name(path), node)
        return is_quantized(node)

    named, structure = jax.tree.flatten_with_path(tree, note, is_leaf_takes_path=True)
    pairs = [(_name(path), leaf) for path, leaf in named]
    layers = _Layers({name: leaf.shape for name, leaf in pairs if hasattr(leaf, "shape")}, nodes)

    def choose(name: str, leaf: Any) -> Choice:
        if not isinstance(leaf, jax.Array | np.ndarray):
            return None
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return None
        if callable(rule):
            return rule(name, leaf)
        assert qtype is not None
        if not layers.is_matrix(name):
            return None
        chosen = fitting(qtype, math.prod(leaf.shape[axis] for axis in layers.summed(name)))
        return chosen if chosen is qtype or chosen.is_quantized else None

    choices = [choose(name, leaf) for name, leaf in pairs]
    if qtype is not None and all(choice is None for choice in choices):
        raise ValueError(
            "quantize_tree: found no float kernel, weight or embedding whose inputs fill blocks of "
            f"{min(qtype.block_size, 32)} values; for arrays of other names, pass a function"
        )
    leaves = [
        leaf if choice is None else _convert(name, leaf, choice, layers)
        for (name, leaf), choice in zip(pairs, choices, strict=True)
    ]
    new = {id(leaf) for leaf, choice in zip(leaves, choices, strict=True) if choice is not None}

    def rebox(node: Any) -> Any:
        match jax.tree.leaves(node, is_quantized) if is_box(node) else None:
            case [weight] if is_quantized(weight) and id(weight) in new:
                return with_stored_axes(node, weight)
        return node

    converted = jax.tree.unflatten(structure, leaves)
    result: Tree = jax.tree.map(rebox, converted, is_leaf=lambda n: is_box(n) or is_quantized(n))
    return result


def _convert(name: str, x: Any, choice: Any, layers: _Layers) -> Any:
    try:
        qtype, axes = choice if isinstance(choice, tuple) else (choice, layers.summed(name))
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


@dataclasses.dataclass(frozen=True)
class _Layers:
    """What a tree tells of its arrays. Both mappings go by path."""

    shapes: Mapping[str, tuple[int, ...]]
    nodes: Mapping[str, Any]

    def is_matrix(self, name: str) -> bool:
        """Whether it is a matrix, or a stack of them. Shapes cannot rule out stacked norms."""
        layer, _, last = name.rpartition("/")
        kind = f"{layer.rpartition('/')[2]} {type(self.nodes.get(layer)).__name__}".lower()
        if last not in ("kernel", "weight", "embedding") or "norm" in kind or "conv" in kind:
            return False
        return bool(self._stated(name)) or 2 <= len(self.shapes[name]) <= 3

    def summed(self, name: str) -> tuple[int, ...]:
        is_kernel = name.split("/")[-1] == "kernel" and len(self.shapes[name]) > 1
        return self._stated(name) or ((-2,) if is_kernel else (-1,))

    def _stated(self, name: str) -> tuple[int, ...] | None:
        """The axes that a Flax kernel sums over, if its layer or its siblings tell."""
        layer, slash, last = name.rpartition("/")
        shape, node = self.shapes[name], self.nodes.get(layer)
        if last != "kernel" or len(shape) < 2:
            return None
        inputs, outputs = (getattr(node, f"{side}_features", None) for side in ("in", "out"))
        if isinstance(inputs, tuple) and isinstance(outputs, tuple):  # NNX's LinearGeneral.
            return tuple(range(-len(inputs) - len(outputs), -len(outputs)))
        if match := re.fullmatch(r".*,(\w+)->(.*)", getattr(node, "einsum_str", "")):
            axes = [
                i - len(match[1]) for i, letter in enumerate(match[1]) if letter not in match[2]
            ]
            if axes and axes[-1] - axes[0] < len(axes):
                return tuple(axes)

        parent, _, own = layer.rpartition("/")
        query, out = (
            self.shapes.get(f"{parent}/{n}/kernel".lstrip("/"), ()) for n in ("query", "out")
        )
        if own in _HEADS and len(query) > 2 and query[-2:] == out[-3:-1]:
            return (-3, -2) if own == "out" else (-3,)
        # A bias has the output's axes. In a stack, it has the first axis and the last instead.
        bias = self.shapes.get(f"{layer}{slash}bias", ())
        if 1 < len(bias) < len(shape) and bias == shape[-len(bias) :] and bias[0] != shape[0]:
            return tuple(range(-len(shape), -len(bias)))
        return None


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
