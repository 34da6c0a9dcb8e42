"""Times jaxggml through `jax.jit`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

import jaxggml as jg
from benchmarks.cases import Case, median_microseconds


def _block(case: Case, stacks: list[Any], x: jax.Array, logits: jax.Array) -> jax.Array:
    x, logits = jax.lax.optimization_barrier((x, logits))  # As if the router had made them.
    gate, up, down = stacks
    return jg.moe(x, *jg.route(logits, case.used), gate=gate, up=up, down=down)


def _multiply(case: Case, w: Any, x: jax.Array, ids: Any) -> jax.Array:
    if case.block:
        return _block(case, w, x, ids)
    if case.qtype is jg.QType.BF16:
        return x @ w.T
    if case.fp8_scale is not None:
        return jg.fp8_matmul(w, x)
    return jg.mul_mat(w, x) if ids is None else jg.mul_mat_id(w, x, ids)


def _operands(case: Case, weights: list[Any], x: Any) -> tuple[list[Any], jax.Array]:
    if case.qtype is jg.QType.BF16:
        return jax.device_put(weights), jnp.asarray(x, case.dtype)
    scale = None if case.fp8_scale is None else np.full(case.fp8_scale, 1e-3, np.float32)
    if case.block:
        # Every third stack is cut into rows the other way, as a down projection.
        weights = [
            [gate, up, down.reshape(case.experts, case.k, -1)]
            for gate, up, down in zip(weights[::3], weights[1::3], weights[2::3], strict=False)
        ]
    stacks = jax.tree.map(lambda w: jg.QuantizedArray(w, case.qtype, scale), weights)
    return stacks, jnp.asarray(x, case.dtype)


def compile_replay(case: Case) -> jax.stages.Compiled:
    @jax.jit  # So that it is traced once.
    def call(w: Any, x: jax.Array, ids: jax.Array | None) -> tuple[jax.Array, jax.Array, jax.Array]:
        # Each call waits for the one before, as ggml's nodes do.
        x, y = jax.lax.optimization_barrier((x, _multiply(case, w, x, ids)))
        return x, y.ravel(), y.ravel()[:1]

    def graph(weights: list[Any], x: jax.Array) -> tuple[jax.Array, jax.Array]:
        firsts = []
        # The ids are constants, in device memory: hundreds of arguments would slow the dispatch.
        for i, ids in enumerate(case.logits() if case.block else case.ids()):
            x, y, first = call(weights[i % len(weights)], x, ids if case.used else None)
            firsts.append(first)
        # The next round's x depends on every result, so XLA can neither drop a call nor hoist it.
        return x + 0 * jax.lax.concatenate(firsts, 0).max(), y

    def replay(weights: list[Any], x: jax.Array) -> Any:
        y = jnp.zeros(x.size if case.block else case.tokens * max(case.used, 1) * case.n, x.dtype)
        return jax.lax.fori_loop(0, case.rounds, lambda _, xy: graph(weights, xy[0]), (x, y))

    shapes = jax.eval_shape(lambda *arrays: _operands(case, *arrays), case.weights(), case.x())
    # Leaves XLA's own dot to cuBLAS, which spares it minutes of tuning.
    program = jax.jit(replay).lower(*shapes).compile({"xla_gpu_enable_triton_gemm": False})
    if (program.as_text() or "").count(" custom-call(") < case.calls:
        raise RuntimeError(f"{case}: XLA merged or dropped calls")
    return program


def time(case: Case, program: jax.stages.Compiled) -> tuple[float, NDArray[np.float32]]:
    """Microseconds per call, and the last call's result."""
    weights, x = _operands(case, case.weights(), case.x())
    time = median_microseconds(lambda: program(weights, x)[1].block_until_ready())
    return time / (case.rounds * case.calls), np.asarray(program(weights, x)[1], np.float32)
