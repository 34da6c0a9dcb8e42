"""Times any function as many dependent calls over distinct buffers, in one jitted loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.cases import median_microseconds

OperandSets = Sequence[tuple[Any, ...]]


class Chain:
    """Compiles on construction, which threads may do side by side. Timing needs an idle host.

    Args:
        function: Takes one set of operands.
        operand_sets: Arrays, or only their shapes. Together they should be many times the L2 cache.
        calls: How many make one round, which becomes a CUDA graph. They take the sets in turn, and
            each keeps its result until the round ends. By default, one for each set. On an H100 a
            round costs some 20 µs of its own, so use dozens.
        rounds: How many make one replay, which should last for milliseconds.
        in_place: Whether the result replaces the first operand, which timing then consumes.
        options: For XLA's compiler.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        operand_sets: OperandSets,
        *,
        calls: int | None = None,
        rounds: int = 16,
        in_place: bool = False,
        options: dict[str, Any] | None = None,
    ) -> None:
        calls = calls or len(operand_sets)
        self._calls_per_replay, self._carried = calls * rounds, int(in_place)

        @jax.jit  # So that it is traced once.
        def call(baton: jax.Array, operands: tuple[Any, ...]) -> tuple[jax.Array, Any]:
            # Each call waits for the one before, and XLA can merge none with another.
            baton, operands = lax.optimization_barrier((baton, operands))
            return lax.optimization_barrier((baton, function(*operands)))

        def one_round(baton: jax.Array, carried: list[Any], fixed: list[Any]) -> Any:
            carried, firsts = list(carried), [baton]
            for i in range(calls):
                turn = i % len(fixed)
                baton, result = call(baton, (*carried[turn], *fixed[turn]))
                if in_place:
                    carried[turn] = (result,)
                else:
                    firsts += [y.ravel()[:1].astype(baton.dtype) for y in jax.tree.leaves(result)]
            # The next round depends on every result, so XLA can neither drop a call nor hoist it.
            return baton + lax.concatenate(firsts, 0).max(), carried

        def replay(carried: list[Any], fixed: list[Any]) -> Any:
            start = jnp.zeros(1, jnp.float32), carried
            return lax.fori_loop(0, rounds, lambda _, state: one_round(*state, fixed), start)

        lowered = jax.jit(replay, donate_argnums=0).lower(*self._split(operand_sets))
        self.program = lowered.compile(options)

    def _split(self, operand_sets: OperandSets) -> tuple[list[Any], list[Any]]:
        sets, count = list(map(tuple, operand_sets)), self._carried
        return [operands[:count] for operands in sets], [operands[count:] for operands in sets]

    def microseconds(self, operand_sets: OperandSets) -> float:
        """Per call, from the median wall time of a replay, once its graph has been captured."""
        carried, fixed = self._split(jax.block_until_ready(jax.device_put(operand_sets)))

        def replay() -> None:
            _, carried[:] = jax.block_until_ready(self.program(carried, fixed))

        return median_microseconds(replay) / self._calls_per_replay
