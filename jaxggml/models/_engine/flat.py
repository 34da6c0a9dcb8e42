"""A pytree that is quick to pass to a jitted function, again and again."""

from __future__ import annotations

import dataclasses
from typing import Any, Generic, TypeVar

import jax

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat(Generic[Tree]):
    """A tree's leaves in a list. Otherwise each call runs Python for every `QuantizedArray`."""

    leaves: list[jax.Array]
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Tree) -> Flat[Tree]:
        return cls(*jax.tree.flatten(tree))

    def tree(self) -> Tree:
        tree: Tree = jax.tree.unflatten(self.structure, self.leaves)
        return tree
