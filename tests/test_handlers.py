"""Raw FFI calls: a valid call of each target, with one buffer made wrong at a time.

Both processors parse calls with the same code. `sanitize_cpu.sh` also runs these, and so shows that
a call which is accepted stays inside its buffers.
"""

import jax
import numpy as np
import pytest
from operation_cases import FUNCTIONS, operands

from jaxggml._ops.primitive import Kernels

pytestmark = pytest.mark.parametrize("native", ["cpu-baseline"], indirect=True)

# For each operation, the (buffer, axis) whose other size also makes a valid call.
STILL_VALID = {
    "mul_mat": set(),
    "mul_mat_id": {(0, 1)},  # An input for each id.
    "route": set(),
    "quantize": {(1, 1)},  # A scale for each row, here and in the calls with a cache.
    "dequantize": {(1, 1)},
    "get_rows": {(1, 1)},  # A shorter table.
    "set_rows": {(2, 2), (3, 1)},  # The first takes each row for a position.
    "rms_norm": set(),
    "soft_max": {(1, 2), (2, 2)},  # They no longer broadcast.
    "flash_attn": {(2, 1), (4, 1)},
    "rope_store": {(9, 1), (10, 1)},
}


def first_call(name, monkeypatch):
    """The target, the types of its operands and of its results, and its attributes."""
    found, target = [], Kernels.target

    def recording(self, name, results, in_place):
        def call(*operands, **attributes):
            found.append((name, list(operands), jax.tree.leaves(results), attributes))
            return target(self, name, results, in_place)(*operands, **attributes)

        return call

    monkeypatch.setattr(Kernels, "target", recording)
    jax.clear_caches()
    jax.jit(FUNCTIONS[name]).lower(*operands(3)[name])
    return found[0]


def spoilt(buffer):
    shape, dtype = buffer.shape, buffer.dtype
    for axis, size in enumerate(shape):
        yield axis, (*shape[:axis], size - 1 or 2, *shape[axis + 1 :]), dtype
    yield "rank", (), dtype
    yield "type", shape, np.int16


@pytest.mark.parametrize("name", STILL_VALID)
def test_a_wrong_buffer_is_an_error(native, name, monkeypatch):
    target, inputs, results, attributes = first_call(name, monkeypatch)

    def is_refused(buffers):
        arrays = [np.zeros(buffer.shape, buffer.dtype) for buffer in buffers]
        call = jax.ffi.ffi_call(f"jaxggml_{target}", arrays[len(inputs) :])
        try:
            jax.block_until_ready(call(*arrays[: len(inputs)], **attributes))
        except jax.errors.JaxRuntimeError as error:
            assert "jaxggml: " in str(error)
            return True
        return False

    buffers = inputs + results
    assert not is_refused(buffers)
    accepted = {
        (i, change)
        for i, buffer in enumerate(buffers)
        if buffer.size  # The CPU needs no workspace.
        for change, *wrong in spoilt(buffer)
        if not is_refused([*buffers[:i], jax.ShapeDtypeStruct(*wrong), *buffers[i + 1 :]])
    }
    assert accepted == STILL_VALID[name]
