import ml_dtypes
import numpy as np
import pytest
from cases import normal, on_each_platform
from limits import LIMIT_FOR
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference


def angles(*shape):
    turns = 3 * normal(shape, 4)
    return np.cos(turns), np.sin(turns)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("columns", "start", "pairs"),
    [(128, 0, 64), (256, 0, 32), (576, 512, 32), (48, 8, 12), (7, 1, 2)],
)
def test_edge_sizes(backend, columns, start, pairs, interleaved):
    x, turn = normal((2, 3, 5, columns)), angles(2, 3, pairs)
    y = np.asarray(jg.rope(x, *turn, interleaved=interleaved, start=start))
    assert_nmse(y, reference.rope(x, *turn, interleaved, start), LIMIT_FOR["a rotation"])
    turning = np.s_[start : start + 2 * pairs]
    assert_array_equal(np.delete(y, turning, 3), np.delete(x, turning, 3))


@on_each_platform("cpu-plain")
@pytest.mark.parametrize(
    ("heads", "rows"), [((2, 3), (3,)), ((2, 3), (1, 3)), ((3,), (3,)), ((2, 3), (2, 3))]
)
@pytest.mark.parametrize("pairs", [0, 8])
def test_edge_shared_angles(backend, heads, rows, pairs):
    x, turn = normal((*heads, 2, 16)), angles(*rows, pairs)
    assert_nmse(jg.rope(x, *turn), reference.rope(x, *turn), LIMIT_FOR["a rotation"])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("interleaved", [False, True])
def test_edge_16_bit_floats_are_rounded_once(native, dtype, interleaved):
    x, turn = normal((2, 3, 2, 80), 1, dtype), angles(3, 32)
    wide = jg.rope(x, *turn, interleaved=interleaved, preferred_element_type=np.float32)
    assert_nmse(wide, reference.rope(x, *turn, interleaved), LIMIT_FOR["a rotation"])
    assert_array_equal(jg.rope(x, *turn, interleaved=interleaved), wide.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": normal((3, 16))}, r"x must be \[B, T, H, D\] or \[T, H, D\]"),
        ({"sin": normal((3, 3))}, r"cos and sin must both be \[2, 3, P\] or \[3, P\]"),
        ({"start": 9}, "with P at most 3"),
        ({"start": -1}, "start must be a static integer from 0 to 16"),
    ],
)
def test_refuses(change, message):
    given = {"x": normal((2, 3, 1, 16)), "cos": normal((3, 4)), "sin": normal((3, 4))}
    with pytest.raises(ValueError, match=f"rope: .*{message}"):
        jg.rope(**given | change)
