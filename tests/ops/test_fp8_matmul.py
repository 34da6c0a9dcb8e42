"""On CPU, `fp8_matmul` is plain JAX's rounding and then `mul_mat`, which has tests on every path.

sanitize.sh runs the `test_edge_` ones.
"""

import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from cases import (
    by_tile,
    normal,
    on_one_cpu_path,
    primitives,
    thinned,
    weights,
)
from kernel_paths import CPU, CUDA
from limits import LIMIT, LIMIT_FOR
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference
from jaxggml.testing._blocks import decode

E4M3 = ml_dtypes.float8_e4m3fn
# Against a reference that does not round the activations to FP8.
FP8_LIMIT, FP8_GLU_LIMIT = 2e-3, 4e-3


def fp8(shape, seed=0):
    """A plain FP8 array, and its values."""
    codes = (60 * normal(shape, seed + 100)).astype(E4M3)
    return codes, codes.astype(float)


def rounded(x, scale):
    return np.clip(x / scale, -448, 448).astype(E4M3).astype(float) * scale


def peak_scale(x, axis):
    return np.abs(x).max(axis, keepdims=True) / np.float32(448)


@thinned(
    ("k", "layout", "tokens"),
    itertools.product([272, 275], [(), (130, 1), (2, 3)], [1, 2, 20, 70]),
    [
        (272, (), 1),
        (275, (), 70),
        (275, (130, 1), 2),
        (272, (130, 1), 20),
        (275, (2, 3), 1),
        (272, (2, 3), 70),
    ],
    whole=[*CUDA, "cuda-plain"],
    part=CPU[:1],
)
def test_edge_every_weight_scale(backend, k, layout, tokens):
    (w, values), scale, x, bias = fp8((130, k)), normal(layout, 4), normal((tokens, k)), normal(130)
    values = values * (by_tile(scale, values.shape) if layout == (2, 3) else scale)
    y = jg.fp8_matmul(w, x, w_scale=scale, bias=500 * bias)
    assert_nmse(y, x @ values.T + 500 * bias, FP8_LIMIT)


@pytest.mark.parametrize("tokens", [9, 33, 65, 97, 129, 161, 193, 600])
def test_every_tile_size(cuda, tokens):
    (w, values), scale = fp8((16_770, 640)), normal((132, 5), 4)
    x = normal((tokens, 640)) * np.abs(normal((tokens, 1), 5))
    expected = rounded(x, peak_scale(x, -1)) @ (values * by_tile(scale, values.shape)).T
    for dtype in (np.float32, jnp.bfloat16):
        y = jg.fp8_matmul(w, x, w_scale=scale, preferred_element_type=dtype)
        assert_nmse(y, expected, LIMIT_FOR["16-bit floats"])


@thinned(
    ("n", "k", "tokens"),
    [
        (*shape, tokens)
        for shape in [(2, 3), (31, 257), (31, 16), (1, 4112), (300, 20_000)]
        for tokens in (1, 5, 200)
    ],
    [(2, 3, 1), (2, 3, 200), (31, 257, 5), (31, 16, 200), (1, 4112, 200), (300, 20_000, 1)],
    whole=[*CUDA, "cuda-plain"],
    part=CPU[:1],
)
def test_edge_any_shape(backend, n, k, tokens):
    (w, values), x = fp8((n, k)), normal((tokens, k))
    y = jg.fp8_matmul(w, x, x_scale=0.01)
    assert_nmse(y, rounded(x, np.float32(0.01)) @ values.T, LIMIT_FOR["float weights"])


@thinned(
    ("k", "tokens"),
    itertools.product([384, 8000, 387], [1, 6, 150]),
    [(384, 150), (8000, 1), (387, 6)],
    whole=[*CUDA, "cuda-plain"],
    part=CPU[:1],
)
def test_edge_a_gate_with_its_own_scales(backend, k, tokens):
    (w, values), (gate, gate_values) = fp8((2, 200, k)), fp8((2, 200, k), 1)
    unit = np.float32(4 / 60 / np.sqrt(k))
    scale, gate_scale = unit * normal((2, 200, 1), 4), unit * normal((2, 2, -(-k // 128)), 5)
    x, bias = normal((2, tokens, k)), normal((2, 200), 2)
    y = jg.fp8_matmul(w, x, w_scale=scale, gate=gate, gate_scale=gate_scale, gate_bias=bias)
    gated = x @ (gate_values * by_tile(gate_scale, values.shape)).mT + bias[:, None]
    assert_nmse(y, reference.glu("swiglu", gated, x @ (values * scale).mT), FP8_GLU_LIMIT)


@pytest.mark.parametrize("x_scale", [None, "token", "tensor"])
@on_one_cpu_path("cpu-plain")
def test_dynamic_scales(backend, x_scale):
    (w, values), x = fp8((64, 256)), normal((3, 14, 256)) * np.exp(normal((3, 14, 1), 2))
    scale = peak_scale(x, None if x_scale == "tensor" else -1)
    assert_nmse(
        jg.fp8_matmul(w, x, x_scale=x_scale),
        rounded(x, scale) @ values.T,
        LIMIT_FOR["16-bit floats"],
    )


@pytest.mark.parametrize("tokens", [1, 3, 40])
@pytest.mark.parametrize("per_token", [False, True])
@on_one_cpu_path()
def test_a_given_scale_saturates(backend, per_token, tokens):
    (w, values), x = fp8((64, 256)), normal((tokens, 256))
    x[:, 7], x[:, 9] = 1e6, -np.inf
    scale = np.float32(0.002) * (1 + np.arange(tokens, dtype="f")[:, None] if per_token else 1)
    assert_nmse(
        jg.fp8_matmul(w, x, x_scale=scale), rounded(x, scale) @ values.T, LIMIT_FOR["float weights"]
    )
    exact = jg.fp8_matmul(w, x, x_scale=scale, precision="highest")
    assert_nmse(exact, np.clip(x, -448 * scale, 448 * scale) @ values.T, LIMIT["highest"])


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("layout", [None, (), "per token"])
@on_one_cpu_path()
def test_edge_activations_that_are_fp8_already(backend, layout, tokens):
    (w, values), (x, x_values) = fp8((64, 264)), fp8((tokens, 264), 1)
    scale = None if layout is None else normal((tokens, 1) if layout else (), 4)
    y = jg.fp8_matmul(w, x, x_scale=scale)
    assert y.dtype == jnp.bfloat16
    assert_nmse(
        y, x_values * (1 if scale is None else scale) @ values.T, LIMIT_FOR["16-bit floats"]
    )


@pytest.mark.parametrize("tokens", [5, 70])
@on_one_cpu_path("cpu-plain")
def test_an_outlier_changes_no_other_token(backend, tokens):
    (w, values), x = fp8((64, 256)), normal((tokens, 256))
    clean = np.asarray(jg.fp8_matmul(w, x))
    x = x.copy()
    x[0], x[1, 77], x[2, 5], x[3] = 0, np.nan, 1e30, 1e-25 * x[3]
    y = np.asarray(jg.fp8_matmul(w, x))
    assert_array_equal(y[0], 0)
    assert np.isnan(y[1]).all()
    for token in (2, 3):
        assert_nmse(y[token], values @ x[token], FP8_LIMIT)
    assert_array_equal(y[4:], clean[4:])


@on_one_cpu_path("cpu-plain")
def test_a_nan_does_not_spoil_the_scale_of_a_tensor(backend):
    (w, values), x = fp8((64, 256)), normal((9, 256))
    x[0, 3] = np.nan
    y = np.asarray(jg.fp8_matmul(w, x, x_scale="tensor"))
    assert np.isnan(y[0]).all()
    assert_nmse(y[1:], x[1:] @ values.T, FP8_LIMIT)
    assert_array_equal(jg.fp8_matmul(w, np.zeros((9, 256), np.float32), x_scale="tensor"), 0)


@on_one_cpu_path("cpu-plain")
def test_long_sums_keep_float32_precision(backend):
    # Of one sign, so that a sum in the tensor cores' 14 bits would stop growing.
    w, x = np.abs(fp8((40, 65_536))[0]), np.abs(fp8((40, 65_536), 1)[0])
    y = jg.fp8_matmul(w, x, preferred_element_type=np.float32)
    assert_nmse(y, x.astype(float) @ w.astype(float).T, LIMIT_FOR["long FP8 sums"])


@on_one_cpu_path("cpu-plain")
def test_quantized_arrays_bring_their_scale(backend):
    dense, x = normal((50, 300), 2), normal((7, 300), dtype=np.float16)
    w = jg.quantize(dense, "F8_E4M3")
    values = decode(w.data, "F8_E4M3") * np.asarray(w.scale, float)
    y = jg.fp8_matmul(w, x)
    assert y.dtype == np.float16
    assert_nmse(y, x @ values.T, FP8_LIMIT)
    exact = jg.fp8_matmul(w, x, precision="highest", preferred_element_type=np.float32)
    assert_nmse(exact, x @ values.T, LIMIT["highest"])


@on_one_cpu_path("cpu-plain")
def test_consecutive_batches_share_a_matrix(backend):
    (w, values), x = fp8((1, 2, 9, 96)), normal((3, 4, 5, 96))
    w_scale, x_scale = normal((1, 2), 2), 0.004 * np.exp(normal((3, 4, 5, 1), 3))
    y = jg.fp8_matmul(w, x, w_scale=w_scale, x_scale=x_scale)
    shared = (values * w_scale[..., None, None]).repeat(2, 1)
    assert_nmse(y, rounded(x, x_scale) @ shared.mT, LIMIT_FOR["16-bit floats"])


@pytest.mark.parametrize("mapped", ["x", "x_scale", "x+x_scale", "w", "w_scale", "w+w_scale+x"])
@pytest.mark.parametrize("x_layout", [(), (5, 1)])
@on_one_cpu_path()
def test_vmap_equals_a_loop(backend, x_layout, mapped):
    batched = {
        "w": fp8((3, 8, 32))[0],
        "x": normal((3, 5, 32)),
        "w_scale": normal((3, 8, 1), 2),
        "x_scale": 0.004 * np.exp(normal((3, *x_layout), 3)),
    }
    axes = {name: 0 if name in mapped.split("+") else None for name in batched}

    def element(i):
        return {name: value[0 if axes[name] is None else i] for name, value in batched.items()}

    operands = {name: value if axes[name] == 0 else value[0] for name, value in batched.items()}
    y = jax.vmap(lambda a: jg.fp8_matmul(**a), [axes])(operands)
    assert_nmse(y, np.stack([jg.fp8_matmul(**element(i)) for i in range(3)]), LIMIT["highest"])


def test_vmap_over_tokens_is_one_call():
    w = fp8((8, 32))[0]
    names = primitives(jax.vmap(lambda x: jg.fp8_matmul(w, x)), normal((3, 32)))
    assert names.count("jaxggml_fp8_matmul") == 1
    assert "scan" not in names


@pytest.mark.parametrize(("n", "k", "tokens"), [(0, 32, 2), (4, 0, 2), (4, 32, 0)])
@pytest.mark.parametrize("x_scale", [None, "tensor"])
@on_one_cpu_path()
def test_empty_operands(backend, x_scale, n, k, tokens):
    w, x = np.ones((n, k), E4M3), np.ones((tokens, k), np.float32)
    y = jg.fp8_matmul(w, x, x_scale=x_scale, bias=np.ones(n, np.float32))
    assert_array_equal(y, np.ones((tokens, n)))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"w": normal((4, 32))}, TypeError, "w must be F8_E4M3 or float8_e4m3fn, got float32"),
        ({"gate": weights("Q8_0", (4, 32))[0]}, TypeError, "gate must be F8_E4M3 .* got Q8_0"),
        ({"w": jg.quantize(normal((4, 32)), "F8_E4M3"), "w_scale": 2}, ValueError, "already"),
        ({"w_scale": np.ones(4)}, ValueError, r"must have one of the shapes .* got \(4,\)"),
        ({"gate_scale": 2}, ValueError, "gate_scale needs a gate"),
        ({"x": normal((2, 31))}, ValueError, r"w of shape \(4, 32\) and x of \(2, 31\)"),
        ({"x_scale": "row"}, ValueError, "x_scale must be 'token', 'tensor' or numbers"),
        ({"x_scale": np.ones(2)}, ValueError, r"have shape \(2, 1\), got \(2,\)"),
        ({"x": fp8((2, 32))[0], "x_scale": "token"}, ValueError, "in FP8 already"),
    ],
)
def test_refuses(keywords, error, message):
    with pytest.raises(error, match=f"fp8_matmul: .*{message}"):
        jg.fp8_matmul(**{"w": fp8((4, 32))[0], "x": normal((2, 32)), **keywords})


@on_one_cpu_path("cpu-plain")
@pytest.mark.parametrize("x_scale", ["token", "tensor", 0.004])
def test_experts(backend, x_scale):
    (w, values), w_scale, x = fp8((4, 24, 48)), normal(4) / 60, normal((9, 48))
    ids, bias = np.int32([[0, 3], [2, 2], [-1, 4]] * 3), normal((4, 24), 2)
    scale = {"token": peak_scale(x, -1), "tensor": peak_scale(x, None)}.get(x_scale, x_scale)
    expected = reference.mul_mat_id(
        values * w_scale[:, None, None], rounded(x, np.float32(scale)), ids, bias=bias
    )
    assert_nmse(
        jg.fp8_matmul(w, x, w_scale, x_scale, ids=ids, bias=bias),
        expected,
        LIMIT_FOR["16-bit floats"],
    )
    with pytest.raises(ValueError, match=r"fp8_matmul: for w of shape \(4, 24, 48\) and ids of"):
        jg.fp8_matmul(w, x[:5], ids=ids)
