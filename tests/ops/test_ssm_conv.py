import jax
import ml_dtypes
import numpy as np
import pytest
from cases import normal, on_each_platform, on_one_cpu_path, owned
from limits import LIMIT_FOR
from numpy.testing import assert_array_equal
from recurrent_cases import LAYOUTS, conv_operands, is_padding, with_nan_in_padding

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference


def check(x, weight, state, limit=None, **keywords):
    y, new = jg.ssm_conv(x, weight, state, **keywords)
    expected, expected_state = reference.ssm_conv(x, weight, state, **keywords)
    assert (y.dtype, new.dtype) == (x.dtype, state.dtype)
    assert_nmse(y, expected, limit or LIMIT_FOR["a convolution"])
    assert_array_equal(np.float64(new), expected_state)
    return np.asarray(y)


@pytest.mark.parametrize("layout", LAYOUTS)
@on_one_cpu_path("cpu-plain")
def test_edge_every_layout(backend, layout):
    tokens, states, keywords = LAYOUTS[layout]
    x, weight, state = conv_operands(tokens, states)
    y = check(with_nan_in_padding(x, tokens, keywords), weight, state, bias=normal(40), **keywords)
    assert_array_equal(y[is_padding(tokens, keywords)], 0)


@pytest.mark.parametrize(("channels", "taps"), [(1, 1), (7, 2), (520, 3), (1031, 4), (16, 9)])
def test_edge_sizes(backend, channels, taps):
    check(*conv_operands((2, 37), 2, channels, taps), lengths=np.array([37, 2]))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("wide_state", [False, True])
def test_edge_16_bit_floats(native, dtype, wide_state):
    x, weight, state = conv_operands((2, 21), 2, 72, dtype=dtype)
    state = np.float32(state) if wide_state else state
    check(x, weight.astype(dtype), state, LIMIT_FOR["16-bit floats"], bias=normal(72, 4, dtype))


@on_each_platform("cpu-plain")
def test_pieces_continue_each_other(backend):
    x, weight, state = conv_operands((2, 9), 2)
    whole, last = jg.ssm_conv(x, weight, state)
    for first, end in [(0, 1), (1, 3), (3, 3), (3, 9)]:
        y, state = jg.ssm_conv(x[:, first:end], weight, state)
        np.testing.assert_allclose(y, whole[:, first:end], rtol=0, atol=1e-6)
    assert_array_equal(state, last)


def test_edge_traced_starts_that_make_no_sense_stay_in_bounds(native):
    x, weight, state = conv_operands((50,), 5)
    starts = jax.device_put(np.int32([40, -7, 2**31 - 1, 3, 50, 20]))
    y, new = jg.ssm_conv(x, weight, state, query_starts=starts)
    assert np.isfinite(y).all() and np.isfinite(new).all()


@on_each_platform()
def test_a_donated_state_is_written_in_place(backend):
    x, weight, state = owned(conv_operands((2, 1), 2))
    address = state.unsafe_buffer_pointer()
    _, new = jax.jit(jg.ssm_conv, donate_argnums=2)(x, weight, state)
    assert new.unsafe_buffer_pointer() == address


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": normal((5, 8))}, ValueError, r"needs x \[B, T, C\], .* got \(5, 8\)"),
        ({"query_starts": [0, 2, 5]}, ValueError, r"needs x \[tokens, C\]"),
        ({"weight": normal((4, 8))}, ValueError, r"weight \[C, W\]"),
        ({"state": normal((2, 4, 8))}, ValueError, r"state \[B, W - 1, C\]"),
        ({"state": normal((3, 3, 8))}, ValueError, "2 sequences but 3 states, and no slots"),
        ({"state": np.ones((2, 3, 8), int)}, TypeError, "state must be a float array"),
        ({"bias": normal(4)}, ValueError, r"bias must have shape \(8,\)"),
        ({"lengths": [1, 2, 3]}, ValueError, r"lengths must be a scalar or \[2\]"),
        ({"slots": [0]}, ValueError, r"slots must be \[2\]"),
        ({"slots": [1, 1]}, ValueError, "several sequences would write slot 1"),
        ({"x": normal((5, 8)), "query_starts": [0, 3, 2]}, ValueError, "never decrease"),
        ({"x": normal((5, 8)), "query_starts": [0, 3, 6]}, ValueError, "0 to the 5 tokens"),
        ({"x": normal((5, 8)), "query_starts": [[0, 3]]}, ValueError, r"must be \[B \+ 1\]"),
        ({"x": normal((5, 8)), "query_starts": [0, 3, 5], "lengths": 1}, ValueError, "leave out"),
    ],
)
def test_refuses(change, error, message):
    given = dict(zip(("x", "weight", "state"), conv_operands((2, 5), 2, 8), strict=True))
    with pytest.raises(error, match=f"ssm_conv: .*{message}"):
        jg.ssm_conv(**given | change)
