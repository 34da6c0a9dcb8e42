"""Evaluates a program, with each run of native calls as one; see ffi/handlers/call_sequence.cc."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxggml._fuse.memory import Homes
from jaxggml._fuse.program import Call, Equation, Program, Value, View
from jaxggml._ops.primitive import Kernels

# In the order of `Layouts::next_type`.
_TYPES = [
    jnp.dtype(name)
    for name in ("bool", "uint8", "int32", "float32", "float16", "bfloat16", "float8_e4m3fn")
]


def evaluate(program: Program, kernels: Kernels) -> list[jax.Array]:
    evaluator = _Evaluator(program, kernels)
    for node in program.nodes:
        if isinstance(node, Call):
            evaluator.add_call(node)
        elif isinstance(node, Equation):
            evaluator.add_equation(node)
    evaluator.end_run()
    return [evaluator.array(view) for view in program.results]


class _Evaluator:
    """Holds calls back for as long as no equation needs their results."""

    def __init__(self, program: Program, kernels: Kernels) -> None:
        self._kernels, self._uses = kernels, program.uses()
        self._arrays = {value: value.given for value in self._uses if value.given is not None}
        self._run: list[Call] = []

    def array(self, view: View) -> Any:
        array = self._arrays[view.value]
        # Under shard_map, neither a constant nor an FFI call's result knows that it varies.
        if axes := view.value.varying - jax.typeof(array).manual_axis_type.varying:
            array = jax.lax.pcast(array, tuple(axes), to="varying")
        return array if np.shape(array) == view.shape else jax.lax.reshape(array, view.shape)

    def add_equation(self, node: Equation) -> None:
        if any(view.value not in self._arrays for view in node.operands):
            self.end_run()
        primitive, params = node.source.primitive, node.source.params
        with node.source.ctx.manager:
            arrays = primitive.bind(
                *map(self.array, node.operands), **primitive.get_bind_params(params)
            )
        self._keep(node.results, arrays if primitive.multiple_results else [arrays])

    def add_call(self, call: Call) -> None:
        # XLA copies what is overwritten and still needed, but it can do so only between calls.
        needs_copy = not all(self._is_last_use(call, i) for i in range(call.in_place))
        if needs_copy:
            self.end_run()
        self._run.append(call)
        if needs_copy:
            self.end_run()

    def end_run(self) -> None:
        run, self._run = self._run, []
        if len(run) == 1:
            self._call_alone(run[0])
        elif run:
            self._call_together(run)

    def _is_last_use(self, call: Call, position: int) -> bool:
        uses = self._uses[call.operands[position].value]
        return uses[-1].node is call and sum(use.node is call for use in uses) == 1

    def _keep(self, views: Sequence[View], arrays: Sequence[jax.Array]) -> None:
        self._arrays.update(zip((view.value for view in views), arrays, strict=True))

    def _call_alone(self, call: Call) -> None:
        results = [jax.ShapeDtypeStruct(shape, value.dtype) for value, shape in call.results]
        operands = map(self.array, call.operands)
        self._keep(
            call.results,
            self._kernels.call(
                call.name, results, *operands, in_place=call.in_place, **call.attributes
            ),
        )

    def _call_together(self, run: list[Call]) -> None:
        calls = set(run)

        def outlives_run(value: Value) -> bool:
            return any(use.node not in calls for use in self._uses[value])

        homes, layouts = Homes(run, outlives_run), [len(run)]
        attribute_sets: list[dict[str, Any]] = []
        for call in run:
            attributes = {"name": call.name, **self._kernels.typed(call.attributes)}
            if attributes not in attribute_sets:
                attribute_sets.append(attributes)
            layouts.append(attribute_sets.index(attributes))
            for views in (call.operands, call.results):
                layouts.append(len(views))
                for value, shape in views:
                    layouts += [*homes.place_of(value), _TYPES.index(value.dtype)]
                    layouts += [len(shape), *shape]
        arrays = self._kernels.target("sequence", homes.result_types(), homes.in_place)(
            *(self.array(View(value, value.shape)) for value in homes.operands),
            layouts=np.array(layouts, np.int64),
            **{str(i): attributes for i, attributes in enumerate(attribute_sets)},
        )
        self._arrays.update({value: arrays[index] for value, index in homes.kept().items()})
