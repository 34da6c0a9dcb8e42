"""Runs a decoder's layers, tracing those that are alike only once."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml.models.layers import Decoder, Recurrent, Step
from jaxggml.models.layers._states import gather
from jaxggml.models.layers._step import Router

Captured = dict[str, dict[int, jax.Array]]


def run_layers(
    decoder: Decoder,
    x: jax.Array,
    states: Sequence[Any],
    step: Step,
    tokens: jax.Array | None,
    router: Router | None,
    remat: bool,
) -> tuple[jax.Array, tuple[Any, ...], Captured]:
    """Unrolled, because a scan would copy each layer's weights out of their stack."""
    inputs: Sequence[jax.Array | None] = [None] * len(states)
    if decoder.layer_inputs:
        if tokens is None:
            raise ValueError("this model's layers read the tokens too; pass them with embeddings")
        inputs = decoder.layer_inputs(tokens, x, step)
    run, new_states = _traced_once(_run_layer, remat), []
    captured: Captured = {name: {} for name in step.captured}
    for i, (layer, state) in enumerate(zip(decoder.layers, states, strict=True)):
        own = step._replace(layer_input=inputs[i], router=router and _of_layer(router, i))
        x, state, shared, values = run(layer, x, state, own)
        new_states.append(state)
        step.shared.update(shared)
        for name, value in values.items():
            if value is not None:
                captured[name][i] = value
    return x, tuple(new_states), captured


def _of_layer(router: Router, layer: int) -> Callable[..., Any]:
    def route(logits: jax.Array, default: Callable[..., Any]) -> tuple[jax.Array, ...]:
        weights, ids = router(logits, layer, default)
        return jnp.asarray(weights), jnp.asarray(ids)

    return route


def _run_layer(layer: Any, x: jax.Array, state: Any, step: Step) -> tuple[Any, ...]:
    known = set(step.shared)
    if step.paging and isinstance(state, Recurrent) and not state.takes_slots:
        x, state = _with_gathered_state(layer, x, state, step, step.paging.slots)
    else:
        x, state = layer(x, state, step)
    step.capture(hidden=x)
    return x, state, {k: v for k, v in step.shared.items() if k not in known}, step.captured


def _with_gathered_state(
    layer: Any, x: jax.Array, pool: Recurrent, step: Step, slots: jax.Array
) -> tuple[jax.Array, Recurrent]:
    def scatter(whole: jax.Array, rows: jax.Array) -> jax.Array:
        # Padding has the slot -1, which must not count from the end.
        return whole.at[slots].set(rows, mode="drop", wrap_negative_indices=False)

    x, own = layer(x, jax.tree.map(lambda whole: gather(whole, slots), pool), step)
    return x, dataclasses.replace(pool, arrays=tuple(map(scatter, pool.arrays, own.arrays)))


def _traced_once(function: Callable[..., Any], remat: bool) -> Callable[..., Any]:
    """Like `jax.jit`, but whatever is not an array is static, wherever it is in the arguments.

    The checkpoint for `remat` is within the jit, so that its derivative is also traced only once.
    """

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def traced(tree: Any, constants: tuple[Any, ...], arrays: list[Any]) -> Any:
        def of_arrays(arrays: list[Any]) -> Any:
            leaves = (c if x is None else x for c, x in zip(constants, arrays, strict=True))
            return function(*tree.unflatten(leaves))

        return (jax.checkpoint(of_arrays) if remat else of_arrays)(arrays)

    def call(*arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        arrays = [x if isinstance(x, jax.Array | np.ndarray) else None for x in leaves]
        constants = (c if x is None else None for c, x in zip(leaves, arrays, strict=True))
        return traced(tree, tuple(constants), arrays)

    return call
