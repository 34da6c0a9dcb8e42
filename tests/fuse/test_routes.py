"""What `fuse` does with the work between a router and its experts."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from cases import native_on_one_cpu_path, normal, uneven_ids
from fusion import experts, run_fused
from limits import LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference

ROUTINGS = {
    "softmax": {},
    "unnormalized": {"normalize": False, "scale": 2.5},
    "biased groups": {"scoring": "sigmoid", "bias": normal(40, 7), "groups": 4, "top_groups": 2},
}


def assert_same(fused, apart):
    for own, other in zip(jax.tree.leaves(fused), jax.tree.leaves(apart), strict=True):
        assert_array_equal(own, other)


@pytest.mark.parametrize(
    ("routing", "tokens", "used", "dtype"),
    [
        ("softmax", 1, 4, np.float32),
        ("unnormalized", 5, 3, ml_dtypes.bfloat16),
        ("biased groups", 16, 2, np.float32),
    ],
)
@native_on_one_cpu_path
def test_edge_padding_is_masked_by_the_route_itself(native, routing, tokens, used, dtype):
    keywords, _ = experts(40, 64, 32)
    x, logits = normal((tokens, 64)), normal((tokens, 40), 3, dtype)

    def function(keywords, x, logits, real):
        weights, ids = jg.route(logits, used, **ROUTINGS[routing])
        ids = jnp.where(real[:, None], ids, -1)
        return jg.moe(x, weights, ids, **keywords), weights, ids

    operands = keywords, x, logits, np.arange(tokens) % 3 != 1
    results, calls = run_fused(function, *operands)
    assert_same(results, function(*operands))
    assert calls == ["route moe"]


@pytest.mark.parametrize(
    "change",
    [
        lambda weights, ids, real: (weights, jnp.where(real[:, None], ids, 0)),
        lambda weights, ids, real: (weights, jnp.where(real[:, None], -1, ids)),
        lambda weights, ids, real: (weights, jnp.where(real[None, :], ids, -1)),
        lambda weights, ids, real: (weights, jnp.where(real[:, None], ids.T, -1)),
        lambda weights, ids, real: (weights, jnp.where(real[:, None] & real[None, :], ids, -1)),
        lambda weights, ids, real: (weights, jnp.where(weights[:, :1] > 0.5, ids, -1)),
        lambda weights, ids, real: (weights, jnp.where(real[:, None], ids, -1) + ids % 2),
        lambda weights, ids, real: (2 * weights, ids),
        lambda weights, ids, real: (weights[::-1], ids),
    ],
)
@native_on_one_cpu_path
def test_other_changes_to_the_routing_are_kept(native, change):
    def function(keywords, x, logits, real):
        return jg.moe(x, *change(*jg.route(logits, 3), real), **keywords)

    operands = experts(8, 64, 32)[0], normal((3, 64)), normal((3, 8), 3), np.arange(3) != 1
    assert_same(jg.fuse(function)(*operands), function(*operands))


@pytest.mark.parametrize("tokens", [1, 5])
@native_on_one_cpu_path
def test_edge_the_shared_experts_sigmoid(native, tokens):
    keywords, values = experts(8, 64, 32, shared=True)
    operands = normal((tokens, 64)), normal((tokens, 3), 2), uneven_ids((tokens, 3), 8)
    logits = np.float32([0.7, -200, 200, -np.inf, -3])[:tokens, None]

    def function(keywords, operands, logits):
        # A step makes them, as in a model. Otherwise XLA would take the sigmoid beforehand.
        weight = jax.nn.sigmoid(jg.mul_mat(jnp.ones((1, 1)), logits, precision="highest"))
        return jg.moe(*operands, **keywords, shared_weight=weight, precision="highest")

    y, (call,) = run_fused(function, keywords, operands, logits)
    weight = 1 / (1 + np.exp(-np.float64(logits)))
    assert_nmse(y, reference.moe(*operands, **values, shared_weight=weight), LIMIT["highest"])
    assert "elementwise" not in call
