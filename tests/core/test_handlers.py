"""Raw FFI calls: a valid call of each target, with one thing made wrong at a time.

Both processors parse calls with the same code. `sanitize_cpu.sh` also runs these, and so shows that
a call which is accepted stays inside its buffers.
"""

from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import pytest
from operation_cases import FUNCTIONS, operands

import jaxggml as jg
from jaxggml import _native
from jaxggml._ops.primitive import Kernels

pytestmark = pytest.mark.parametrize("native", ["cpu-baseline"], indirect=True)

# For each target, the (buffer, change) that also makes a valid call. A number is an axis.
STILL_VALID = {
    "mul_mat": set(),
    "mul_mat_id": {(0, 1)},  # An input for each id.
    "moe": {(0, 1)},
    "fp8_matmul": set(),
    "route": set(),
    "quantize": {(1, 1)},  # A scale for each row, here and in the calls with a cache.
    "search": {(1, 0)},  # An importance for each half of the rows.
    "dequantize": {(1, 1)},
    "get_rows": {(1, 1)},  # A shorter table.
    "set_rows": {(2, 2), (3, 1)},  # The first takes each row for a position.
    "rms_norm": set(),
    "soft_max": {(1, 2), (2, 2)},  # They no longer broadcast.
    "flash_attn": {(2, 1), (4, 1)},
    "rope_store": {(9, 1), (10, 1)},
}
NO_KERNEL = "fp8_matmul has no CPU kernel"


class Call(NamedTuple):
    target: str
    inputs: list
    results: list
    attributes: dict

    def error(self):
        """The handler's message, or None if it accepts the call."""
        arrays = [np.zeros(buffer.shape, buffer.dtype) for buffer in self.inputs]
        call = jax.ffi.ffi_call(f"jaxggml_{self.target}", self.results)
        try:
            jax.block_until_ready(call(*arrays, **self.attributes))
        except jax.errors.JaxRuntimeError as error:
            assert "jaxggml: " in str(error)
            return None if NO_KERNEL in str(error) else str(error)  # That follows all the checks.
        return None

    def changes(self):
        """Each call that differs in one buffer's size along one axis, its rank or its type."""
        buffers, count = self.inputs + self.results, len(self.inputs)
        for i, buffer in enumerate(buffers):
            # The CPU needs no workspace.
            for change, *wrong in spoilt(buffer.shape, buffer.dtype) if buffer.size else ():
                changed = [*buffers[:i], jax.ShapeDtypeStruct(*wrong), *buffers[i + 1 :]]
                yield (i, change), self._replace(inputs=changed[:count], results=changed[count:])


def spoilt(shape, dtype):
    for axis, size in enumerate(shape):
        yield axis, (*shape[:axis], size - 1 or 2, *shape[axis + 1 :]), dtype
    yield "rank", (), dtype
    yield "type", shape, np.int16


def recorded(name, function, *arguments):
    """The first call of the target `name` that lowering the function makes."""
    found, target = [], Kernels.target

    def recording(self, name, results, in_place):
        def call(*operands, **attributes):
            found.append(Call(name, list(operands), jax.tree.leaves(results), attributes))
            return target(self, name, results, in_place)(*operands, **attributes)

        return call

    jax.clear_caches()
    with mock.patch.object(Kernels, "target", recording):
        jax.jit(function).lower(*arguments)
    return next(call for call in found if call.target == name)


def valid_call(name):
    cases = operands(3)
    w, _, x, row = cases["mul_mat"]
    if name == "search":
        return recorded(name, lambda x, row: jg.quantize(x, "Q4_0", importance=row), x[:2], row)
    if name == "sequence":
        return recorded(name, jg.fuse(lambda w, x: jg.rms_norm(jg.mul_mat(w, x))), w, x)
    if name == "fp8_matmul":  # Only CUDA's lowering makes this call: mul_mat's, with x's scale.
        _, (x, *fp8), results, attributes = recorded("mul_mat", jg.mul_mat, *cases[name])
        scale = jax.ShapeDtypeStruct((*x.shape[:2], 1), np.float32)
        return Call(name, [x, scale, *fp8], results, attributes | {"x_scale": np.int64(1)})
    return recorded(name, FUNCTIONS[name], *cases[name])


def test_every_target_is_tested(native):
    assert _native.targets() == sorted(f"jaxggml_{name}" for name in [*STILL_VALID, "sequence"])


@pytest.mark.parametrize("name", STILL_VALID)
def test_a_wrong_buffer_is_an_error(native, name):
    call = valid_call(name)
    assert call.error() is None
    assert {what for what, wrong in call.changes() if not wrong.error()} == STILL_VALID[name]


@pytest.mark.parametrize("name", [*STILL_VALID, "sequence"])
def test_empty_and_missing_operands_are_errors(native, name):
    call = valid_call(name)
    assert call._replace(inputs=[]).error()
    for i, buffer in enumerate(call.inputs):
        empty = jax.ShapeDtypeStruct((0, *buffer.shape[1:]), buffer.dtype)
        assert call._replace(inputs=[*call.inputs[:i], empty, *call.inputs[i + 1 :]]).error(), i


def test_a_sequence_needs_room_for_its_steps(native):
    """It takes its buffers for bytes, so their shapes and types do not matter."""
    call = valid_call("sequence")

    def sizes(call):
        return np.array([x.size * x.dtype.itemsize for x in call.inputs + call.results])

    assert call.error() is None
    for what, changed in call.changes():
        assert bool(changed.error()) == (sizes(changed) < sizes(call)).any(), what


def test_a_damaged_layout_of_a_sequence_is_an_error(native):
    call = valid_call("sequence")
    layouts = call.attributes["layouts"]

    def error(**attributes):
        return call._replace(attributes=call.attributes | attributes).error()

    for i in range(len(layouts)):
        assert error(layouts=np.where(np.arange(len(layouts)) == i, (-1, 2**40)[i % 2], layouts)), i
    assert "end too soon" in error(layouts=layouts[:-1])
    assert "names no operation" in error(**{"0": call.attributes["0"] | {"name": "sequence"}})
