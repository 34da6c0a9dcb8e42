"""What all layers share in one call of a model."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp

Precision = Literal["highest"] | None
Routing = tuple[jax.Array, jax.Array]  # Weights and ids.
Router = Callable[[jax.Array, int, Callable[[jax.Array], Routing]], Routing]

T = TypeVar("T")


class Paging(NamedTuple):
    """Where an engine keeps the states of a call's S sequences."""

    tables: dict[int, jax.Array]  # Page tables `[S, P]`, by the size of the window, or 0 for none.
    slots: jax.Array  # [S]: the places of the recurrent states.
    positions: jax.Array
    # With these, B is 1, and that row has every sequence's tokens one after another.
    query_starts: jax.Array | None


class Step(NamedTuple):
    """One call of a model, for B rows of T tokens. Each row is a sequence, except in an engine."""

    starts: jax.Array  # [B]: how many tokens each sequence had before.
    lengths: jax.Array | None  # [B]: how many of its new ones are real, or None if all are.
    real: jax.Array  # [B, T]; false for padding.
    precision: Precision
    dtype: str  # Of the activations that products read.
    # What layers leave for later ones. An entry is never replaced.
    shared: dict[str, Any]
    # Has a key for each name that the caller asked for, which a layer may fill.
    captured: dict[str, jax.Array | None]
    router: Callable[[jax.Array, Callable[[jax.Array], Routing]], Routing] | None = None
    layer_input: jax.Array | None = None  # This layer's, from the decoder's `layer_inputs`.
    paging: Paging | None = None

    @property
    def positions(self) -> jax.Array:
        if self.paging:
            return self.paging.positions
        return self.starts[:, None] + jnp.arange(self.real.shape[1], dtype=jnp.int32)

    @property
    def extents(self) -> dict[str, Any]:
        """The keywords that tell an operation which tokens belong to each sequence."""
        if self.paging and self.paging.query_starts is not None:
            return {"query_starts": self.paging.query_starts}
        return {"lengths": self.lengths}

    def tokens(self, x: jax.Array) -> jax.Array:
        """`[B, T, ...]` as an operation takes it with `extents`: ragged tokens have no B."""
        return x if "lengths" in self.extents else x.reshape(x.shape[1:])

    def once(self, key: str, compute: Callable[[], T]) -> T:
        """Computes a value in the first layer that needs it."""
        if key not in self.shared:
            self.shared[key] = compute()
        value: T = self.shared[key]
        return value

    def capture(self, **values: jax.Array) -> None:
        self.captured.update({name: x for name, x in values.items() if name in self.captured})


class Function(Protocol):
    """A part of a layer that has no state, such as an MLP."""

    def __call__(self, x: jax.Array, step: Step, /) -> jax.Array: ...
