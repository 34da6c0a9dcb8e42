import jax
import numpy as np
import pytest
from cases import ALL_TYPES, normal, on_one_cpu_path, random_ids, unit_weights, weights
from limits import GLU_LIMIT, LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference


@pytest.mark.parametrize("qtype", ALL_TYPES)
def test_every_type(native, qtype):
    w, values = weights(qtype, (5, 35, 768))
    x, ids = normal((3, 768)), random_ids((3, 2), 5)
    assert_nmse(
        jg.mul_mat_id(w, x, ids), reference.mul_mat_id(values, x[:, None], ids), LIMIT[None]
    )


@pytest.mark.parametrize("precision", LIMIT)
@pytest.mark.parametrize("tokens", [1, 50])
@pytest.mark.parametrize("gate_type", ["MXFP4", "Q5_0"])
def test_every_fusion(backend, gate_type, tokens, precision):
    scale = np.float32([1, 2, 0.5, 3])
    w, values = weights("MXFP4", (4, 21, 96), scale=scale)
    gate, gate_values = unit_weights(gate_type, (4, 21, 96), 1)
    x, ids = normal((tokens, 3, 96)), random_ids((tokens, 3), 4)
    bias, gate_bias = normal((4, 21), 2), normal((4, 21), 3)
    y = jg.mul_mat_id(
        w, x, ids, bias=bias, gate=gate, gate_bias=gate_bias, glu="swiglu_oai", precision=precision
    )
    up = reference.mul_mat_id(values * scale[:, None, None], x, ids, bias=bias)
    expected = reference.glu(
        "swiglu_oai", reference.mul_mat_id(gate_values, x, ids, bias=gate_bias), up
    )
    assert_nmse(y, expected, GLU_LIMIT[precision])


@pytest.mark.parametrize("tokens", [(), (2, 3)])
@pytest.mark.parametrize("inputs", [(), (1,), (2,)])
@on_one_cpu_path("cpu-plain")
def test_rank_decides_the_form_of_x(backend, tokens, inputs):
    w, values = weights("Q8_0", (3, 7, 32))
    x, ids = normal((*tokens, *inputs, 32)), random_ids((*tokens, 2), 3)
    flat = ids.reshape(-1, 2)
    expected = reference.mul_mat_id(values, x.reshape(len(flat), -1, 32), flat).reshape(
        *ids.shape, 7
    )
    assert_nmse(jg.mul_mat_id(w, x, ids, precision="highest"), expected, LIMIT["highest"])


@pytest.mark.parametrize("gate_type", ["Q4_0", "Q8_0"])
@on_one_cpu_path("cpu-plain")
def test_edge_ids_out_of_range_give_zero_rows(backend, gate_type):
    (w, _), (gate, _) = weights("Q4_0", (3, 600, 64)), weights(gate_type, (3, 600, 64), 1)
    x, bias = normal((2, 64)), np.ones((3, 600), np.float32)
    fused = {"bias": bias, "gate": gate, "gate_bias": bias}
    ids = np.array([[-1, 2, 3], [1, 2**31 - 1, -(2**31)]])
    y, valid = np.asarray(jg.mul_mat_id(w, x, ids, **fused)), (ids >= 0) & (ids < 3)
    assert_array_equal(y[~valid], 0)
    assert_array_equal(y[valid], jg.mul_mat_id(w, x, ids.clip(0, 2), **fused)[valid])
    assert np.all(y[valid] != 0)


@pytest.mark.parametrize("routing", ["uniform", "one expert"])
@on_one_cpu_path("cpu-plain")
def test_edge_many_experts_and_repeated_ids(backend, routing):
    w, values = weights("Q4_0", (300, 5, 32))
    ids = random_ids((40, 4), 300) if routing == "uniform" else np.full((40, 4), 299)
    x = normal((40, 4, 32))
    assert_nmse(
        jg.mul_mat_id(w, x, ids, precision="highest"),
        reference.mul_mat_id(values, x, ids),
        LIMIT["highest"],
    )


@on_one_cpu_path("cpu-plain")
def test_more_slots_than_a_grid_axis_holds(backend):
    w, values = weights("Q8_0", (16, 3, 32))
    for shape in [(8192, 10), (70_000, 1), (1, 70_000)]:
        x, ids = normal((shape[0], 1, 32)), random_ids(shape, 16)
        assert_nmse(jg.mul_mat_id(w, x, ids), reference.mul_mat_id(values, x, ids), LIMIT[None])


@on_one_cpu_path("cpu-plain")
def test_new_ids_do_not_recompile(backend):
    (w, values), x, traces = weights("Q4_0", (4, 8, 32)), normal((2, 1, 32)), []

    @jax.jit
    def multiply(w, x, ids):
        traces.append(None)
        return jg.mul_mat_id(w, x, ids, precision="highest")

    for ids in (np.array([[0], [1]]), np.array([[3], [3]])):
        assert_nmse(multiply(w, x, ids), reference.mul_mat_id(values, x, ids), LIMIT["highest"])
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("w_shape", "x_shape", "ids", "error", "message"),
    [
        ((4, 32), (1, 32), [[0]], ValueError, r"\[experts, N, K\], got shape \(4, 32\)"),
        ((2, 4, 32), (1, 2, 32), [[0, 1, 1]], ValueError, r"\(1, 3, 32\), got \(1, 2, 32\)"),
        ((2, 4, 32), (2, 32), [[0]], ValueError, r"got \(2, 32\)"),
        ((2, 4, 32), (32,), 0, ValueError, "got a scalar"),
        ((2, 4, 32), (32,), [0.0], TypeError, "ids must be integers"),
    ],
)
def test_refuses(w_shape, x_shape, ids, error, message):
    with pytest.raises(error, match=f"mul_mat_id: .*{message}"):
        jg.mul_mat_id(weights("Q8_0", w_shape)[0], normal(x_shape), ids)
