"""What differs between the CPU's instruction sets, on each of them, and its threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from cases import ALL_TYPES, normal, unit_weights, weights
from limits import GLU_LIMIT, LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference
from jaxggml.testing._blocks import block_sizes, decode, random_blocks


@jax.jit
def by_each_kernel(w, x):
    """A tile of tokens and one more for the dot products, then enough for panels."""
    exact = jg.mul_mat(w, x, precision="highest")
    return jg.dequantize(w), jg.mul_mat(w, x[:5]), jg.mul_mat(w, x), exact


@pytest.mark.parametrize("qtype", ALL_TYPES)
def test_every_type(cpu, qtype):
    # A panel and a half, then part of a span if the blocks allow it. The last band is partial.
    block = block_sizes(qtype)[0]
    w, values = weights(qtype, (45, 768 + 3 * block % 256))
    x = normal((19, w.shape[1]))
    decoded, few, many, exact = by_each_kernel(w, x)
    assert_array_equal(decoded, values.astype(np.float32))
    assert_nmse(few, x[:5] @ values.T, LIMIT[None])
    assert_nmse(many, x @ values.T, LIMIT[None])
    assert_nmse(exact, x @ values.T, LIMIT["highest"])


@pytest.mark.parametrize(
    ("qtype", "byte"),
    [("Q8_0", 0x80), *[(q, 0xFF) for q in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_0", "Q1_0")]],
)
def test_the_largest_codes_overflow_no_sum(cpu, qtype, byte):
    data = random_blocks(qtype, (4, 256)).reshape(4, -1, block_sizes(qtype)[1])
    data[..., 4 if qtype.endswith("_1") else 2 :] = byte
    data, x = data.reshape(4, -1), np.ones((19, 256), np.float32)
    _, few, many, _ = by_each_kernel(jg.QuantizedArray(data, qtype), x)
    expected = x @ decode(data, qtype).astype(float).T
    assert_nmse(
        few, expected[:5], LIMIT["highest"]
    )  # Ones are rounded to the largest code, exactly.
    assert_nmse(many, expected, LIMIT["highest"])


@pytest.mark.parametrize("tokens", [9, 10, 14, 129])
def test_every_tile_of_tokens_with_a_gate_of_another_type(cpu, tokens):
    w, values = unit_weights("Q4_K", (70, 512))
    gate, gate_values = unit_weights("Q6_K", (70, 512), 1)
    x, bias = normal((tokens, 512)), normal(70, 2)
    expected = reference.glu("swiglu", x @ gate_values.T, x @ values.T + bias)
    assert_nmse(jg.mul_mat(w, x, bias=bias, gate=gate), expected, GLU_LIMIT[None])


@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_products_that_share_their_activations_give_the_bits_that_they_do_apart(cpu, tokens):
    kinds = ("Q4_K", 150), ("F16", 33), ("Q8_0", 70), ("Q6_K", 64)
    matrices, x = [weights(qtype, (rows, 512))[0] for qtype, rows in kinds], normal((tokens, 512))

    def products(matrices, x):
        a, b, c, unused = matrices
        jg.mul_mat(unused, x)
        return jg.mul_mat(a, x), jg.mul_mat(b, x), jg.mul_mat(c, x, gate=c, precision="highest")

    for joined, apart in zip(jg.fuse(products)(matrices, x), products(matrices, x), strict=True):
        assert_array_equal(joined, apart)


def large_products():
    """More threads cut the rows elsewhere, and the short matrices' tokens into smaller batches."""
    matrices = [weights(q, (n, 1024))[0] for q, n in (("Q4_K", 1500), ("Q6_K", 30), ("F16", 30))]
    with jax.default_device(jax.devices("cpu")[0]):
        return np.concatenate(
            [np.ravel(jg.mul_mat(w, normal((n, 1024)))) for w in matrices for n in (1, 7, 100)]
        )


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cores cannot be chosen here")
def test_one_thread_gives_the_bits_of_several():
    program = (
        "import os, sys; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from test_cpu_products import large_products;"
        "sys.stdout.buffer.write(large_products().tobytes())"
    )
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), *sys.path])
    }
    alone = subprocess.check_output([sys.executable, "-c", program], env=environment)
    assert alone == large_products().tobytes()


def test_callers_on_several_devices_share_the_threads():
    w, x = weights("Q4_K", (1500, 1024))[0], normal((1, 1024))
    operands = [jax.device_put((w, x), device) for device in jax.devices("cpu")]
    expected = np.asarray(jg.mul_mat(*operands[0]))
    with ThreadPoolExecutor(8) as pool:
        for y in pool.map(lambda pair: np.asarray(jg.mul_mat(*pair)), operands * 100):
            assert_array_equal(y, expected)
