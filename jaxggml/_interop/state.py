"""Carries the changes that a function makes to Flax NNX's objects back to the caller's own.

A traced function gets copies of them, so their caches, statistics and random streams would
otherwise stand still. This follows the protocol of NNX's own transformations.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax

# Takes a function of a pytree, and a pytree, and gives what the function would.
Transformation = Callable[[Callable[[Any], Any], Any], Any]


def keeping_state(transform: Transformation, function: Callable[[Any], Any], inputs: Any) -> Any:
    """`transform(function, inputs)`, where the pytree `inputs` may hold NNX's objects."""
    nnx = sys.modules.get("flax.nnx")  # Nobody can have such an object without having imported it.
    if nnx is None:
        return transform(function, inputs)
    tag, same_graphs = object(), False

    def is_split(node: Any) -> bool:
        return isinstance(node, nnx.NodeStates)

    def splits(tree: Any) -> list[Any]:
        return list(filter(is_split, jax.tree.leaves(tree, is_split)))

    def pure(split: Any) -> Any:
        nonlocal same_graphs
        merged = nnx.from_tree(split, ctxtag=tag, is_inner=True)
        structure: Any = jax.tree.structure(split, is_split)
        pairs = zip(structure.flatten_up_to(split), structure.flatten_up_to(merged), strict=True)
        own = [node for leaf, node in pairs if is_split(leaf)]
        before: Any = jax.tree.structure(nnx.to_tree(own))
        result = function(merged)
        same_graphs = before == jax.tree.structure(nnx.to_tree(own))
        return nnx.to_tree((own, result), ctxtag=tag)

    with nnx.update_context(tag):
        given = nnx.to_tree(inputs, ctxtag=tag)
        if not splits(given):
            return transform(function, inputs)
        objects, result = transform(pure, given)
        old, new = (list(map(id, jax.tree.leaves(splits(tree)))) for tree in (given, objects))
        # NNX forbids writing to a model that a jitted function closes over, even the same values.
        if same_graphs and old == new and not splits(result):
            return result
        return nnx.from_tree((objects, result), ctxtag=tag, is_inner=False)[1]
