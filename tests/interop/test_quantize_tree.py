"""`quantize_tree`, `QuantizedKernel`, and how quantized weights are moved and stored."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal, primitives
from limits import LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, random_weights, reference

Q8_0_ERROR = 4e-5  # Of normal values, it is 3e-5.


def parameters():
    shapes = {
        "dense": {"kernel": (64, 10), "bias": (64,)},
        "layers": [{"weight": (10, 64)}, {"weight": (64, 10)}],
        "stack": {"kernel": (3, 32, 5)},
        "tokens": {"embedding": (7, 32)},
        "attention": {"query": {"kernel": (32, 4, 16)}, "out": {"kernel": (4, 16, 32)}},
        "Conv_0": {"kernel": (3, 32, 32)},
        "norms": {"weight": (3, 64)},
    }
    arrays = jax.tree.map(normal, shapes, is_leaf=lambda node: isinstance(node, tuple))
    return arrays | {"ids": {"weight": np.ones((2, 32), int)}, "name": "tiny"}


def test_a_format_that_takes_a_search():
    kernel = normal((256, 10))
    after = jg.quantize_tree({"dense": {"kernel": kernel}}, "Q4_K")["dense"]["kernel"]
    assert after.qtype is jg.QType.Q4_K
    assert_nmse(after.dequantize(), kernel, 6e-3)


def test_blocks_run_along_the_inputs():
    before = parameters()
    after = jg.quantize_tree(before, "q8_0")
    for find, stored in [
        (lambda p: p["dense"]["kernel"], (10, 68)),
        (lambda p: p["layers"][0]["weight"], (10, 68)),
        (lambda p: p["stack"]["kernel"], (3, 5, 34)),
        (lambda p: p["tokens"]["embedding"], (7, 34)),
        (lambda p: p["attention"]["query"]["kernel"], (64, 34)),
        (lambda p: p["attention"]["out"]["kernel"], (32, 68)),
    ]:
        assert [leaf.shape for leaf in jax.tree.leaves(find(after))] == [stored]
        assert find(after).shape == find(before).shape
        assert_nmse(find(after).dequantize(), find(before), Q8_0_ERROR)
    for name in ("Conv_0", "norms", "ids"):
        assert jax.tree.leaves(after[name])[0] is jax.tree.leaves(before[name])[0]
    assert after["dense"]["bias"] is before["dense"]["bias"]
    assert after["layers"][1]["weight"] is before["layers"][1]["weight"]
    assert after["name"] == "tiny"


def test_a_function_chooses_formats_and_axes():
    choices = {"dense/kernel": "Q4_0", "layers/1/weight": ("F8_E4M3", 0), "dense/bias": "BF16"}
    seen = {}

    def rule(path, x):
        seen[path] = x.shape
        return choices.get(path)

    after = jg.quantize_tree(before := parameters(), rule)
    assert len(seen) == 10
    assert seen["attention/out/kernel"] == (4, 16, 32)
    assert after["dense"]["bias"].dtype == jnp.bfloat16
    assert after["stack"]["kernel"] is before["stack"]["kernel"]
    for layer, qtype in [
        (lambda p: p["dense"]["kernel"], "Q4_0"),
        (lambda p: p["layers"][1]["weight"], "F8_E4M3"),
    ]:
        assert_array_equal(layer(after).T.data, jg.quantize(layer(before).T, qtype).data)
    # A second pass takes only what is still float.
    again = jg.quantize_tree(after, "Q8_0")
    assert again["dense"]["kernel"] is after["dense"]["kernel"]
    assert again["stack"]["kernel"].qtype == jg.QType.Q8_0


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        ("Q8_0", ValueError, "found no float kernel, weight or embedding"),
        (lambda *_: "Q8_0", ValueError, r"a/w of shape \(32, 2, 5\): .*multiple of Q8_0's 32"),
        (lambda *_: ("Q8_0", 1), ValueError, "a/w .* its 2 inputs are not a multiple"),
        (lambda *_: ("Q8_0", (0, 2)), ValueError, "a/w .* must be consecutive"),
        (lambda *_: ("Q8_0", 3), ValueError, "a/w .* axis 3 is out of bounds"),
        (lambda *_: True, TypeError, "a/w .* must give a format or None, got True"),
    ],
)
def test_quantize_tree_refuses(rule, error, message):
    with pytest.raises(error, match=f"quantize_tree: .*{message}"):
        jg.quantize_tree({"a": {"w": normal((32, 2, 5))}}, rule)


def test_a_kernel_gives_a_files_matrices_the_axes_of_heads():
    w, x = random_weights("Q4_K", (3, 12, 256), rms=0.1), normal((5, 4, 64))
    kernel = jg.QuantizedKernel(w, (4, 64), (2, 6))
    assert kernel.shape == (3, 4, 64, 2, 6)

    def project(kernel):
        return jnp.tensordot(x, kernel, 2, precision="highest")

    expected = np.tensordot(x, reference.dequantize(w.mT).reshape(kernel.shape), ([1, 2], [1, 2]))
    inside = jg.quantized(lambda kernels: jax.lax.map(project, kernels), strict=True)
    for run in inside, jax.vmap(jg.quantized(project, strict=True)):
        assert_nmse(run(kernel), expected.swapaxes(0, 1), LIMIT["highest"])
        assert "jaxggml_mul_mat" in primitives(run, kernel)
    with pytest.raises(ValueError, match=r"in_shape \(12,\) and out_shape \(256,\) do not fit"):
        jg.QuantizedKernel(w, [12], [256])
    with pytest.raises(TypeError, match=r"needs a QuantizedArray without \.T"):
        jg.QuantizedKernel(w.mT, [12], [256])


@pytest.mark.parametrize(
    "move",
    [
        lambda tree: pickle.loads(pickle.dumps(tree)),
        copy.deepcopy,
        lambda tree: jax.device_put(tree, jax.devices("cpu")[-1]),
        lambda tree: jax.device_put(jax.device_get(tree)),
        lambda tree: pickle.loads(pickle.dumps(jax.device_get(tree))),
    ],
    ids=["pickle", "deepcopy", "device_put", "through the host", "pickled on the host"],
)
def test_weights_survive(move):
    w = random_weights("Q4_K", (6, 256), rms=0.1)
    before = [w, w.T, random_weights("IQ2_XS", (2, 256)), jg.QuantizedKernel(w, [256], [2, 3])]
    after = move(before)
    assert jax.tree.structure(after) == jax.tree.structure(before)
    assert after[0].qtype is jg.QType.Q4_K
    for moved, original in zip(after, before, strict=True):
        assert_array_equal(moved.dequantize(), original.dequantize())


@pytest.mark.parametrize(
    ("asked", "fallback"),
    [("Q4_K", "Q5_0"), ("Q6_K", "Q8_0"), ("IQ4_XS", "IQ4_NL"), ("Q3_K", "Q4_0")],
)
def test_a_width_that_the_blocks_do_not_fit_gets_llama_cpps_fallback(asked, fallback):
    tree = jg.quantize_tree({f"{n}": {"kernel": normal((n, 2))} for n in (256, 576, 40)}, asked)
    assert [str(tree[n]["kernel"].qtype) for n in ("256", "576")] == [asked, fallback]
    assert_array_equal(tree["40"]["kernel"], normal((40, 2)))
