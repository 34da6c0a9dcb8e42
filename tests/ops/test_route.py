import jax
import ml_dtypes
import numpy as np
import pytest
from cases import normal, on_one_cpu_path, primitives
from numpy.testing import assert_allclose, assert_array_equal

import jaxggml as jg
from jaxggml.testing import reference


def assert_routes(logits, k, **keywords):
    weights, ids = jg.route(logits, k, preferred_element_type=np.float32, **keywords)
    expected_weights, expected_ids = reference.route(logits, k, **keywords)
    assert ids.dtype == np.int32
    assert_array_equal(ids, expected_ids)
    assert_allclose(weights, expected_weights, rtol=1e-5)


MODELS = {
    "mixtral": (8, 2, {}),
    "qwen3": (128, 8, {}),
    "qwen2, softmax before": (60, 4, {"normalize": False}),
    "granite": (40, 8, {}),
    "gpt-oss": (32, 4, {}),
    "llama4": (16, 1, {"scoring": "sigmoid", "normalize": False}),
    "deepseek-v2": (160, 6, {"normalize": False, "groups": 8, "top_groups": 3, "group_top": 1}),
    "deepseek-v3": (
        256,
        8,
        {"scoring": "sigmoid", "bias": normal(256) / 4, "groups": 8, "top_groups": 4, "scale": 2.5},
    ),
    "kimi-k2": (384, 8, {"scoring": "sigmoid", "bias": normal(384) / 4}),
    "biased softmax": (64, 6, {"bias": normal(64) / 50}),
    "all of them": (70, 70, {}),
    "one of one": (1, 1, {}),
    "many groups": (300, 5, {"groups": 100, "top_groups": 7}),
    "groups of one": (12, 2, {"groups": 12, "top_groups": 3}),
    "4096 experts": (4096, 40, {}),
    "5000 experts": (5000, 3, {}),
}


@pytest.mark.parametrize("model", MODELS)
@on_one_cpu_path("cpu-plain")
def test_edge_every_rule(backend, model):
    experts, k, keywords = MODELS[model]
    assert_routes(2 * normal((19, experts), 3), k, **keywords)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@on_one_cpu_path("cpu-plain")
def test_half_precision_logits_and_their_ties(backend, dtype):
    logits = np.round(4 * normal((50, 300))).astype(dtype) / dtype(4)
    assert_routes(logits, 10)
    assert jg.route(logits, 10)[0].dtype == dtype


@on_one_cpu_path("cpu-plain")
def test_ties_go_to_the_lower_id(backend):
    logits = np.float32([[-0.0, 0, -0.0, 0, 0, 0], [1, 2, 1, 2, 1, 2]])
    assert_array_equal(jg.route(logits, 4)[1], [[0, 1, 2, 3], [1, 3, 5, 0]])
    assert_array_equal(jg.route(logits, 3, groups=3, top_groups=2)[1], [[0, 1, 2], [1, 3, 0]])


@on_one_cpu_path("cpu-plain")
def test_extreme_logits(backend):
    logits = np.float32([[-np.inf, -3e4, -np.inf, -3e4 - 1], [200, 300, -200, 250]])
    weights, ids = jg.route(logits, 3)
    assert_array_equal(ids, [[1, 3, 0], [1, 3, 0]])
    assert_allclose(weights, [[0.731059, 0.268941, 0], [1, 0, 0]], atol=1e-6)
    weights, ids = jg.route(logits, 3, scoring="sigmoid")
    assert_array_equal(ids, [[1, 3, 0], [1, 3, 0]])
    assert_allclose(weights, [[0, 0, 0], [1 / 3] * 3], atol=1e-6)


@pytest.mark.parametrize("model", ["qwen3", "deepseek-v2", "deepseek-v3"])
@on_one_cpu_path("cpu-plain")
def test_nan_logits_stay_in_their_token(backend, model):
    experts, k, keywords = MODELS[model]
    logits = normal((4, experts))
    clean = jg.route(logits, k, **keywords)
    logits = logits.copy()
    logits[0], logits[1, 77] = np.nan, -np.nan
    weights, ids = map(np.asarray, jg.route(logits, k, **keywords))
    assert np.isnan(weights[:2]).all()
    assert all(len(set(token) & set(range(experts))) == k for token in ids.tolist())
    assert_array_equal(weights[2:], clean[0][2:])
    assert_array_equal(ids[2:], clean[1][2:])


@pytest.mark.parametrize("tokens", [(), (0,), (2, 3), (70_000,)])
@on_one_cpu_path("cpu-plain")
def test_any_token_axes(backend, tokens):
    logits = normal((*tokens, 9))
    weights, ids = jg.route(logits, 2)
    assert weights.shape == (*tokens, 2)
    assert_array_equal(ids, np.argsort(-logits, kind="stable")[..., :2])


@on_one_cpu_path("cpu-plain")
def test_vmap(backend):
    logits, biases = normal((3, 5, 16)), normal((3, 16), 2)

    def route(logits, bias):
        return jg.route(logits, 4, scoring="sigmoid", bias=bias)

    over_tokens = jax.vmap(route, (1, None), 1)
    names = primitives(over_tokens, logits, biases[0])
    assert names.count("jaxggml_route") == 1
    assert not {"scan", "while"} & set(names)
    assert_allclose(over_tokens(logits, biases[0]), route(logits, biases[0]), rtol=1e-6)
    expected = np.stack([route(*pair) for pair in zip(logits, biases, strict=True)], 1)
    assert_allclose(jax.vmap(route)(logits, biases), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("k", "keywords", "error", "message"),
    [
        (0, {}, ValueError, "k must be at least 1, got 0"),
        (13, {}, ValueError, "k is 13, but only 12 experts"),
        (2.0, {}, TypeError, "k must be a static integer"),
        (2, {"scoring": "tanh"}, ValueError, "unknown scoring 'tanh'"),
        (2, {"bias": np.ones(3)}, ValueError, r"bias must have shape \(12,\), got \(3,\)"),
        (2, {"groups": 3}, ValueError, "groups needs top_groups"),
        (2, {"groups": 5, "top_groups": 1}, ValueError, "12 experts do not make 5 equal groups"),
        (2, {"top_groups": 2}, ValueError, "top_groups is 2, but groups is 1"),
        (5, {"groups": 3, "top_groups": 1}, ValueError, "k is 5, but only 4 experts"),
        (2, {"group_top": 3}, ValueError, "group_top must be 1 or 2"),
    ],
)
def test_refuses(k, keywords, error, message):
    with pytest.raises(error, match=f"route: {message}"):
        jg.route(normal((2, 12)), k, **keywords)
