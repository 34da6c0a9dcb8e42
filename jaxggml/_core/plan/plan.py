"""`Plan`: steps that run in one native call. An operation outside `fuse` is a plan of one step."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml._core import native, symbolic
from jaxggml._core.declaration import Declaration
from jaxggml._core.native import Target
from jaxggml._core.plan import encoding, interface
from jaxggml._core.plan.memory import Memory
from jaxggml._core.plan.steps import Step, Value, View


class Plan:
    """Gives its steps their scratch, and lays out their memory.

    Args:
        outlives: Whether something after the steps needs a value that they write.
        ended_by: Why no more steps follow, for `explain`.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        outlives: Callable[[Value], bool],
        target: Target,
        ended_by: Callable[[], str],
    ) -> None:
        self.steps = [_with_scratch(step, target) for step in steps]
        self.target, self.ended_by = target, ended_by
        # A lone step has no use for an arena, whose layout would take known sizes.
        self.memory = Memory(self.steps, outlives if len(steps) > 1 else lambda value: True)

    @property
    def ffi_target(self) -> str:
        """All targets have the same handler. Their names are for those who read a profile."""
        return f"jaxggml_{self.steps[0].call.name if len(self.steps) == 1 else 'sequence'}"

    def attributes(self) -> dict[str, Any]:
        # A model's layers have equal attributes, so they are sent once.
        sets: dict[tuple[Any, ...], int] = {}
        layouts = [len(self.steps)]
        for step in self.steps:
            index = sets.setdefault(tuple(encoding.attributes_of(step).items()), len(sets))
            layouts += [index, step.sharing, *encoding.layouts_of(step, self.memory.place_of)]
        return {
            "interface": interface.version(),
            "path": self.target.path,
            "layouts": np.array(layouts, np.int64),
            **{str(i): {k: encoding.for_xla(v) for k, v in own} for own, i in sets.items()},
        }

    def launch(self, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Makes the FFI call. XLA first copies an overwritten operand that is still needed."""
        count = self.memory.in_place
        call = jax.ffi.ffi_call(
            self.ffi_target,
            self.memory.result_types(),
            input_output_aliases={i: i for i in range(count)},
        )
        updated = operands[:count]
        if self.target.platform == "cuda" and updated:
            # In a loop, XLA may otherwise let them share a buffer with an equal operand.
            updated = jax.lax.optimization_barrier(updated)
        return call(*updated, *operands[count:], **self.attributes())


# `Plan.launch`, or what `explain` puts in its place.
Launch = Callable[[Plan, Sequence[jax.Array]], Sequence[jax.Array]]


def call_alone(call: Declaration, target: Target, launch: Launch) -> list[jax.Array]:
    """The results of a call whose operands are arrays."""
    types = call.result_types()
    step = Step(jax.tree.map(View.new, call), {name: View.new(types[name]) for name in types})
    arrays = {v.value: x for v, x in zip(step.operands, jax.tree.leaves(call), strict=True)}
    plan = Plan([step], lambda value: True, target, lambda: "the end of the operation, unfused")
    results = launch(plan, [arrays[value] for value in plan.memory.operands])
    return [results[plan.memory.kept[view.value]] for view in step.results]


def _with_scratch(step: Step, target: Target) -> Step:
    """With the results that only its kernels see."""
    declared = step.call.results
    types = step.call.result_types(scratch=True) if step.call.has_scratch() else {}
    scratch = {name: View.new(own) for name, own in types.items() if declared[name].scratch}
    step = dataclasses.replace(step, named_results=step.named_results | scratch)
    needs_workspace = target.platform == "cuda" and step.call.needs_workspace
    if needs_workspace and (size := _workspace_bytes(step)) != 0:
        step.named_results["workspace"] = View.new(jax.ShapeDtypeStruct((size,), jnp.uint8))
    return step


def _workspace_bytes(step: Step) -> int:
    """What the CUDA module asks for or, with a symbolic batch, a bound on that."""

    def for_one(view: View) -> View:
        return view.reshape(tuple(symbolic.known_or(size, 1) for size in view.shape))

    one = Step(*jax.tree.map(for_one, (step.call, step.named_results)))
    layouts = encoding.layouts_of(one, lambda view: (0, 0))
    size = native.workspace_bytes(encoding.attributes_of(one), layouts)
    batch = math.prod(filter(symbolic.is_symbolic, step.results[0].shape))
    most = native.MOST_SCRATCH_BYTES if step.call.workspace_is_capped() else None
    return symbolic.scratch_bytes(size, batch, most)
