"""Layers of 5 to 16 tokens, which CUDA's small-batch kernel takes with all that `fuse` merges."""

import ml_dtypes
import numpy as np
import pytest
from cases import normal, tall, unit_weights
from fusion import gains
from limits import GLU_LIMIT, LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference


def large(qtype, k, seed):
    """Weights that the matvec does not take for so many tokens, with an odd count of rows."""
    small, values = unit_weights(qtype, (37, k), seed)
    w, chosen = tall(small, (4 << 20) // k | 1)
    return w, values[chosen]


@jg.fuse
def layer(w, x, gain, bias, residual):
    normed = jg.rms_norm(x, gain)
    joined = [jg.mul_mat(w[name], normed) for name in ("q", "small", "floats")]
    gated = jg.mul_mat(w["up"], normed, gate=w["gate"], gate_bias=bias)
    return *joined, gated, residual + 0.5 * jg.mul_mat(w["q"], x, bias=bias)


def operands(k, dtype=np.float32):
    types = {"q": "Q6_K", "floats": "F16", "up": "Q8_0", "gate": "IQ3_XXS"}
    made = {name: large(qtype, k, i) for i, (name, qtype) in enumerate(types.items())}
    made["small"] = unit_weights("Q4_K", (48, k), 9)
    w, values = ({name: pair[i] for name, pair in made.items()} for i in range(2))
    rows = w["q"].shape[0]
    x = 3 * normal((16, k), dtype=dtype)
    return values, (w, x, gains(k), normal(rows, 3), normal((16, rows), 4))


# One split with idle lanes, a last split that is partial, and more splits than a warp has lanes.
@pytest.mark.parametrize("k", [768, 5376, 34_048])
def test_edge_a_fused_layer_has_the_same_bits_for_5_to_16_tokens(cuda, k):
    values, (w, x, gain, bias, residual) = operands(k)
    normed = reference.rms_norm(x, gain)
    expected = [normed @ values[name].T for name in ("q", "small", "floats")]
    expected += [reference.glu("swiglu", normed @ values["gate"].T + bias, normed @ values["up"].T)]
    expected += [residual + 0.5 * (x @ values["q"].T + bias)]
    results = layer(w, x, gain, bias, residual)
    for y, wanted in zip(results, expected, strict=True):
        assert_nmse(y, wanted, GLU_LIMIT[None])
    for y, among_all in zip(layer(w, x[-5:], gain, bias, residual[-5:]), results, strict=True):
        assert_array_equal(y, among_all[-5:])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_edge_a_norm_of_half_precision_activations(cuda, dtype):
    (w, values), x, gain = large("Q4_K", 1280, 0), normal((9, 1280), dtype=dtype), gains(1280)
    normed = jg.fuse(lambda w, x, gain: jg.mul_mat(w, jg.rms_norm(x, gain)))
    y = normed(w, x, gain.astype(dtype))
    assert_nmse(y, reference.rms_norm(x, gain.astype(dtype)) @ values.T, LIMIT[None])


def test_the_norm_is_merged_and_small_weights_join_the_launch(cuda):
    _, arguments = operands(768)
    (call,) = jg.explain(layer, *arguments).calls
    assert call.steps == (
        *["norm+mul_mat"] * 3,
        "norm+mul_mat+bias+swiglu",
        "mul_mat+bias+residual",
    )
    joined = "tensor cores; in the same launch as the step above"
    assert [how for _, how in call._details[:3]] == ["tensor cores", joined, joined]
