"""Raw FFI calls: a valid plan for each kind of step, with one thing made wrong at a time.

Both processors read plans with the same code. `sanitize_cpu.sh` also runs these, and so shows that
a plan which is accepted stays inside its buffers.
"""

from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal
from operation_cases import FUNCTIONS, operands

import jaxggml as jg
from jaxggml._core import native as _native
from jaxggml._core.plan import encoding
from jaxggml._core.plan.plan import Plan

pytestmark = pytest.mark.parametrize("native", ["cpu-baseline"], indirect=True)

# For each step, the (array, change) that also makes a valid call. A number is an axis.
STILL_VALID = {
    "mul_mat_id": {("x", 1)},  # An input for each id.
    "quantize": {("scale", 2)},  # A scale for each row, here and in the calls with a cache.
    "search": {("importance", 0)},  # An importance for each row.
    "dequantize": {("w_scale", 1)},
    "get_rows": {("w", 1)},  # A shorter table.
    "set_rows": {("w_scale", 2)},
    "soft_max": {("mask", 2), ("sinks", 2)},  # They no longer broadcast.
    "flash_attn": {("k_scale", 2), ("v_scale", 2)},
    "rope_store": {("keys_scale", 2), ("values_scale", 2)},
}


class Call(NamedTuple):
    target: str
    buffers: list
    operand_count: int
    attributes: dict

    def run(self, arrays=None):
        inputs, results = self.buffers[: self.operand_count], self.buffers[self.operand_count :]
        arrays = arrays or [np.zeros(buffer.shape, buffer.dtype) for buffer in inputs]
        return jax.block_until_ready(
            jax.ffi.ffi_call(self.target, results)(*arrays, **self.attributes)
        )

    def error(self, **attributes):
        """The handler's message, or None if it accepts the call."""
        try:
            self._replace(attributes=self.attributes | attributes).run()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            assert "jaxggml: " in str(error)
            return str(error)
        return None

    def with_buffer(self, i, shape, dtype):
        """For a plan of one step, whose arrays are whole buffers."""
        buffers = [*self.buffers[:i], jax.ShapeDtypeStruct(shape, dtype), *self.buffers[i + 1 :]]
        layouts = [1, 0, 0, len(self.places())]
        for at in self.places().values():
            own = buffers[at]
            layouts += [at, 0, encoding.ELEMENT_TYPES.index(own.dtype), own.ndim, *own.shape]
        return self._replace(
            buffers=buffers, attributes=self.attributes | {"layouts": np.int64([*layouts, 0])}
        )

    def places(self):
        """The buffer of each of the first step's arrays."""
        names = [key.removesuffix("_at") for key in self.attributes["0"] if key.endswith("_at")]
        words, places = list(self.attributes["layouts"][4:]), {}
        for name in names:
            places[name], words = words[0], words[4 + words[3] :]
        return places


def spoilt(shape, dtype):
    for axis, size in enumerate(shape):
        yield axis, (*shape[:axis], size - 1 or 2, *shape[axis + 1 :]), dtype
    if dtype != np.uint8:  # Blocks may have any type that gives the same bytes.
        yield "type", shape, np.dtype(bool if dtype != np.bool_ else np.int32)


def recorded(name, function, *arguments):
    """The first call of the target `name` that lowering the function makes."""
    found, attributes = [], Plan.attributes

    def noting(plan):
        operands = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in plan.memory.operands]
        types = operands + plan.memory.result_types()
        found.append(Call(plan.ffi_target, types, len(operands), attributes(plan)))
        return found[-1].attributes

    jax.clear_caches()
    with mock.patch.object(Plan, "attributes", noting):
        jax.jit(function).lower(*arguments)
    return next(call for call in found if call.target == f"jaxggml_{name}")


def with_elementwise_work(w, x, cache, position):
    y = jg.mul_mat(w, x)
    row = jnp.tanh(y[:1, ::-1]) * y.sum(-1)[0]
    return jg.rms_norm(jax.lax.dynamic_update_slice(cache, row, (position, 0)))


def valid_call(name):
    cases = operands(3)
    w, _, x, row = cases["mul_mat"]
    if name == "search":
        return recorded(name, lambda x, row: jg.quantize(x, "Q4_0", importance=row), x[:2], row)
    if name == "sequence":
        return recorded(name, jg.fuse(with_elementwise_work), w, x, x, 1)
    return recorded(name, FUNCTIONS[name], *cases[name])


# Every step that the CPU has a kernel for. Elementwise ones occur only in a sequence.
STEPS = sorted(
    {target.removeprefix("jaxggml_") for target in _native._modules["cpu"].targets()}
    - {"elementwise", "sequence"}
)


@pytest.mark.parametrize("name", STEPS)
def test_an_array_that_contradicts_the_declaration_is_an_error(native, name):
    call, accepted = valid_call(name), set()
    assert call.error() is None
    for array, i in call.places().items():
        shape, dtype = call.buffers[i].shape, call.buffers[i].dtype
        # XLA skips a call whose results are all empty.
        assert i >= call.operand_count or call.with_buffer(i, (0, *shape[1:]), dtype).error()
        for change, *wrong in spoilt(shape, dtype):
            accepted |= set() if call.with_buffer(i, *wrong).error() else {(array, change)}
    assert accepted == STILL_VALID.get(name, set())


def test_errors_name_the_array(native):
    call = valid_call("rms_norm")
    assert "y has a shape that does not fit" in call.with_buffer(2, (3, 31), np.float32).error()
    assert "gain has the wrong rank" in call.with_buffer(1, (1, 32), np.float32).error()
    assert "gain has the wrong type" in call.with_buffer(1, (32,), np.int32).error()
    for key in ("gain_at", "epsilon"):
        without = {k: v for k, v in call.attributes["0"].items() if k != key}
        assert f"{key} is a missing or bad attribute" in call.error(**{"0": without})
    assert "names no operation" in call.error(**{"0": call.attributes["0"] | {"name": "sequence"}})


def test_a_sequence_needs_room_for_its_steps(native):
    call = valid_call("sequence")
    assert call.error() is None
    for i, buffer in enumerate(call.buffers):
        smaller = jax.ShapeDtypeStruct((buffer.size * buffer.dtype.itemsize - 1,), np.uint8)
        buffers = [*call.buffers[:i], smaller, *call.buffers[i + 1 :]]
        assert "outside its buffer" in call._replace(buffers=buffers).error()


def test_a_damaged_layout_or_elementwise_program_is_an_error(native):
    call = valid_call("sequence")
    layouts = call.attributes["layouts"]
    for i in range(len(layouts)):
        assert call.error(layouts=np.where(np.arange(len(layouts)) == i, 2**57, layouts)), i
    assert "ends too soon" in call.error(layouts=layouts[:-1])
    assert "past the last step" in call.error(layouts=np.append(layouts, 0))


def test_a_program_of_another_version_is_refused_by_name(native):
    call = valid_call("rms_norm")
    assert "another version of jaxggml (its interface is 0123," in call.error(interface="0123")
    assert (
        "its interface is unnamed" in call._replace(attributes={"epsilon": np.float32(0)}).error()
    )


def test_a_cache_is_copied_to_a_result_that_does_not_share_its_buffer(native):
    w, ids, row = normal((4, 32)), np.int32([2]), normal((1, 32), 2)
    (updated,) = recorded("set_rows", jg.set_rows, w, ids, row).run([w, ids, row])
    np.testing.assert_array_equal(updated, [w[0], w[1], row[0], w[3]])


def test_a_format_that_a_step_cannot_take_is_an_error(native):
    search = recorded("search", lambda x: jg.quantize(x, "Q1_0"), normal((2, 128)))
    for qtype, message in [(99, "not in this build"), (jg.QType.Q4_K, "whole blocks")]:
        assert message in search.error(
            **{"0": search.attributes["0"] | {"blocks_type": np.int64(qtype)}}
        )
    encode = recorded("quantize", lambda x: jg.quantize(x, "Q8_0"), normal((2, 32)))
    assert "no search" in encode.error(**{"0": encode.attributes["0"] | {"name": "search"}})
