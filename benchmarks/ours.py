"""Times jaxggml through `jax.jit`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

import jaxggml as jg
from benchmarks.cases import Case, Operands, microseconds_per_call


def time(
    case: Case, operands: Operands, rounds: int, dtype: str
) -> tuple[float, NDArray[np.float32]]:
    """Microseconds per call, and the last call's result."""

    def graph(weights: list[jg.QuantizedArray], x: jax.Array) -> tuple[jax.Array, jax.Array]:
        results = []
        # The ids are constants, in device memory: hundreds of arguments would slow the dispatch.
        for i, ids in enumerate(operands.ids):
            w = weights[i % len(weights)]
            y = jg.mul_mat_id(w, x, ids) if case.used else jg.mul_mat(w, x)
            # Each call waits for the one before, as ggml's nodes do.
            x, y = jax.lax.optimization_barrier((x, y))
            results.append(y.ravel())
        # The next round's x depends on every result, so XLA can neither drop a call nor hoist it.
        return x + 0 * jax.lax.concatenate([y[:1] for y in results], 0).max(), results[-1]

    def replay(weights: list[jg.QuantizedArray], x: jax.Array) -> Any:
        y = jnp.zeros(case.tokens * max(case.used, 1) * case.n, x.dtype)
        return jax.lax.fori_loop(0, rounds, lambda _, xy: graph(weights, xy[0]), (x, y))

    weights = [jg.QuantizedArray(w, case.qtype) for w in operands.weights]
    x = jnp.asarray(operands.x, dtype)
    program = jax.jit(replay).lower(weights, x).compile()
    if (program.as_text() or "").count(" custom-call(") < operands.calls:
        raise RuntimeError(f"{case}: XLA merged or dropped calls")
    time = microseconds_per_call(
        lambda: program(weights, x)[1].block_until_ready(), rounds * operands.calls
    )
    return time, np.asarray(program(weights, x)[1], np.float32)
