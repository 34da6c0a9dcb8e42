"""Merges what lies between a router and its experts into `route` and `moe`."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp

from jaxggml._core.plan.steps import View
from jaxggml._fuse.merges import changed, equations, steps
from jaxggml._fuse.program import Node, Program, step_of
from jaxggml._ops.moe.operation import Moe
from jaxggml._ops.route.operation import Route


def merge_masks(program: Program) -> Program:
    """In `where(real[..., None], ids, -1)`, the `route` of `ids` takes the place of `where`."""
    changes: dict[Node, list[Node]] = {}
    places = {node: i for i, node in enumerate(program.nodes)}
    for choice in equations(program, "select_n"):
        if len(choice.operands) != 3:
            continue
        mask, other, ids = choice.operands
        step = step_of(program.sole_use(ids), Route)
        if not (step and mask.dtype == jnp.bool_):
            continue
        own = step.named_results["ids"]
        is_whole = (ids.value, ids.size, ids.shape[-1:]) == (own.value, own.size, own.shape[-1:])
        real = _by_token(mask, program) if is_whole and program.constant(other) == -1 else None
        maker = real and program.makers.get(real.value)
        if real is None or real.size != own.shape[0] or (maker and places[maker] > places[step]):
            continue
        results = step.named_results | {"ids": choice.results[0].reshape(own.shape)}
        call = step.call.replace(real=real)
        changes |= {step: [dataclasses.replace(step, call=call, named_results=results)], choice: []}
    return program.replacing(changes)


def merge_shared_sigmoids(program: Program) -> Program:
    """A `moe` takes the sigmoid that weighs its shared expert, if that is in float32."""
    changes = {}
    for step in steps(program, Moe):
        weight = vars(step.call)["shared_weight"]
        sigmoid = weight and program.equation(weight, "logistic")
        if sigmoid and weight.dtype == jnp.float32:
            logits = sigmoid.operands[0].reshape(weight.shape)
            changes[step] = changed(
                step, step.call.replace(shared_weight=logits, shared_sigmoid=True)
            )
    return program.replacing(changes)


def _by_token(mask: View, program: Program) -> View | None:
    """The flags that `mask` repeats along its last axis, if it does."""
    spread = program.equation(mask, "broadcast_in_dim")
    if spread is None:
        return mask.reshape((mask.size,)) if mask.shape[-1:] in ((), (1,)) else None
    source, places = spread.operands[0], spread.params["broadcast_dimensions"]
    long = [place for place, size in zip(places, source.shape, strict=True) if size > 1]
    if spread.results[0].shape != mask.shape or long != sorted(long) or len(mask.shape) - 1 in long:
        return None
    return source.reshape((source.size,))
