"""Arranges the jobs of a backward pass in tiles that each have one expert, the live ones first."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxggml._core import symbolic
from jaxggml._core.symbolic import ceil_div
from jaxggml._ops.products import by_expert

# Each tile decodes its expert, which takes about as long as multiplying this many rows.
_FEWEST_ROWS = 128


class Tiles(NamedTuple):
    jobs: jax.Array  # [steps, together, rows], counted through the ids. Padding is past their end.
    experts: jax.Array  # [steps, together]; -1 for an idle tile.

    @classmethod
    def of(cls, ids: jax.Array, experts: int, most_together: int) -> Tiles:
        """Has room for the worst routing, so that the host never waits to learn the ids."""
        tokens = symbolic.known_or(ids.shape[0], _FEWEST_ROWS)
        # With twice an expert's even share, few need a second tile.
        wanted = max(2 * ceil_div(tokens * ids.shape[1], experts), _FEWEST_ROWS)
        rows = min(wanted, tokens, by_expert.MOST_TILE_TOKENS)
        count = by_expert.most_tiles(ids, experts, rows)
        together = min(most_together, symbolic.known_or(count, experts))
        count = ceil_div(count, together) * together

        slots = by_expert.slots(jnp.arange(ids.size, dtype=jnp.int32), ids, experts, rows, count)
        jobs = jnp.full_like(ids, ids.size, shape=(count, rows))
        jobs = jobs.at[slots.tile, slots.row].set(slots.job.astype(jnp.int32), mode="drop")
        owners = (
            jnp.full_like(ids, -1, shape=(count,)).at[slots.tile].set(slots.expert, mode="drop")
        )
        return cls(jobs.reshape(-1, together, rows), owners.reshape(-1, together))

    def live_steps(self) -> jax.Array:
        return (self.experts[:, 0] >= 0).sum(dtype=jnp.int32)


def rows_of(x: jax.Array, jobs: jax.Array, ids: jax.Array) -> jax.Array:
    """What `x[T, 1 or k, K]` holds for some jobs, and zeros for padding."""
    sharers = ids.shape[1] // x.shape[1]
    return lax.collapse(x, 0, 2).at[jobs // sharers].get(mode="fill", fill_value=0)
