import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal, on_one_cpu_path, weights
from limits import LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse


def ragged(x, matrices, sizes):
    y, start = np.zeros((len(x), matrices.shape[2])), 0
    for matrix, size in zip(matrices, sizes, strict=True):
        y[start : start + size] = x[start : start + size] @ matrix
        start += size
    return y


@pytest.mark.parametrize("precision", LIMIT)
@pytest.mark.parametrize("qtype", ["Q4_K", "BF16"])
@pytest.mark.parametrize(
    ("rows", "sizes"),
    [
        (5, [1, 0, 3, 1]),
        (700, [300, 0, 1, 399]),
        (700, [0, 200, 100, 0]),
        (9, [4, 2**31 - 1, 2**31 - 1, 7]),
    ],
    ids=["few", "many", "rows left over", "too few rows"],
)
@on_one_cpu_path("cpu-plain")
def test_edge_groups(backend, rows, sizes, qtype, precision):
    (w, values), x = weights(qtype, (4, 40, 256)), normal((rows, 256))
    y = jax.jit(lambda x, w, sizes: jg.ragged_dot(x, w.mT, sizes, precision))(x, w, np.int32(sizes))
    assert_nmse(y, ragged(x, values.mT, sizes), LIMIT[precision])
    assert_array_equal(y[min(sum(sizes), rows) :], 0)


def test_agrees_with_jax():
    (w, values), x, sizes = weights("Q8_0", (3, 16, 32)), normal((12, 32)), np.int32([5, 0, 4])
    expected = jax.lax.ragged_dot(x, values.mT.astype(np.float32), sizes, precision="highest")
    assert_nmse(jg.ragged_dot(x, w.mT, sizes, precision="highest"), expected, LIMIT["highest"])


@on_one_cpu_path("cpu-plain")
def test_blocks_along_the_result(backend):
    (w, values), x, sizes = weights("Q5_0", (3, 20, 64)), normal((30, 20)), [7, 0, 20]
    assert_nmse(jg.ragged_dot(x, w, sizes, "highest"), ragged(x, values, sizes), LIMIT["highest"])


@on_one_cpu_path("cpu-plain")
def test_types_and_empty_operands(backend):
    w, x = weights("Q8_0", (2, 8, 32))[0], normal((4, 32), dtype=jnp.bfloat16)
    assert jg.ragged_dot(x, w.mT, [2, 2]).dtype == jnp.bfloat16
    assert jg.ragged_dot(x, w.mT, [2, 2], preferred_element_type=np.float32).dtype == np.float32
    assert jg.ragged_dot(x[:0], w.mT, [0, 0]).shape == (0, 8)
    assert_array_equal(jg.ragged_dot(x, w[:0].mT, []), np.zeros((4, 8)))


@on_one_cpu_path("cpu-plain")
def test_vmap(backend):
    (w, values), x = weights("Q8_0", (2, 8, 32)), normal((3, 6, 32))
    sizes = np.int32([[1, 5], [6, 0], [2, 2]])
    y = jax.vmap(lambda x, sizes: jg.ragged_dot(x, w.mT, sizes, "highest"))(x, sizes)
    assert_nmse(y, [ragged(x[i], values.mT, sizes[i]) for i in range(3)], LIMIT["highest"])


@pytest.mark.parametrize(
    ("x_shape", "sizes", "error", "message"),
    [
        ((4, 8), [2, 2], ValueError, r"got \(4, 8\), \(2, 32, 8\) and \(2,\)"),
        ((4, 32), [4], ValueError, r"and \(1,\)"),
        ((1, 4, 32), [2, 2], ValueError, r"got \(1, 4, 32\)"),
        ((4, 32), [2.0, 2.0], TypeError, "group_sizes must be integers"),
    ],
)
def test_refuses(x_shape, sizes, error, message):
    with pytest.raises(error, match=f"ragged_dot: .*{message}"):
        jg.ragged_dot(normal(x_shape), weights("Q8_0", (2, 8, 32))[0].mT, sizes)
