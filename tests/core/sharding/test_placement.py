"""The `sharding` of `open_gguf` and of `empty_cache`."""

import jax
import numpy as np
import pytest
from cases import normal, weights
from jax.sharding import NamedSharding
from limits import MESH_LIMIT
from meshes import cpu_mesh, on_cpu, run, spec, spec_of  # noqa: F401
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference


def named(text):
    return NamedSharding(cpu_mesh(), spec(text))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tensors = {
        "matrix.weight": weights("Q4_K", (8, 512), scale=0.5)[0],
        "experts.weight": weights("NVFP4", (4, 6, 128), scale=np.float32([1, 2, 3, 4]))[0],
        "floats": normal((4, 6)),
        "norm": normal(6),
    }
    path = tmp_path_factory.mktemp("sharded") / "model.gguf"
    jg.save_gguf(path, tensors)
    return path, tensors


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("matrix.weight", "ab -"),
        ("matrix.weight", "a b"),
        ("matrix.weight", "- -"),
        ("experts.weight", "a - b"),
        ("floats", "b a"),
    ],
)
def test_each_device_gets_its_part(saved, name, text):
    path, tensors = saved
    tensor = jg.open_gguf(path, sharding=named(text))[name]
    assert spec_of(tensor) == text
    for leaf, expected in zip(*map(jax.tree.leaves, (tensor, tensors[name])), strict=True):
        assert (leaf.shape, len(leaf.addressable_shards)) == (expected.shape, 4)
        for shard in leaf.addressable_shards:
            assert_array_equal(shard.data, np.asarray(expected)[shard.index])


def test_lookup_under_jit(saved):
    file = jg.open_gguf(saved[0], sharding=named("a"))
    with jax.set_mesh(cpu_mesh()):
        values = jax.jit(lambda: file["experts.weight"].dequantize())()
    assert spec_of(values) == "a - -"
    assert_nmse(values, reference.dequantize(saved[1]["experts.weight"]), MESH_LIMIT)


def test_a_function_chooses_by_name_and_shape(saved):
    (path, tensors), device = saved, jax.devices("cpu")[3]
    choices = {
        ("experts.weight", (4, 6, 128)): named("ab"),
        ("matrix.weight", (8, 512)): jax.device_put(0, device).sharding,
    }
    file = dict(jg.open_gguf(path, sharding=lambda *key: choices.get(key)))
    assert file["norm"].devices() == {jax.devices("cpu")[0]}
    assert [leaf.devices() for leaf in jax.tree.leaves(file["matrix.weight"])] == [{device}] * 2
    assert spec_of(file["experts.weight"].scale) == "ab - -"
    x, ids = normal((2, 128)), np.array([[3, 0], [1, 2]])
    y, found = run(lambda w: jg.mul_mat_id(w, x, ids, precision="highest"), file["experts.weight"])
    assert list(found) == ["all-reduce"]
    assert_nmse(y, reference.mul_mat_id(tensors["experts.weight"], x, ids), MESH_LIMIT)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("matrix.weight", "- ab", "K splits only between Q4_K blocks of 256 values"),
        ("experts.weight", "- ab", "does not divide it evenly"),
        ("norm", "a -", "has more axes"),
    ],
)
def test_a_sharding_that_does_not_fit(saved, name, text, message):
    with pytest.raises(ValueError, match=f"open_gguf: tensor '{name}' of shape .*{message}"):
        jg.open_gguf(saved[0], sharding=named(text))[name]


def test_a_spec_is_not_a_sharding(saved):
    with pytest.raises(TypeError, match="sharding must be a Sharding"):
        jg.open_gguf(saved[0], sharding=spec("a"))
    with pytest.raises(TypeError, match="tensor 'norm' needs a Sharding"):
        jg.open_gguf(saved[0], sharding=lambda name, shape: spec("a"))["norm"]
    with pytest.raises(TypeError, match="empty_cache: a cache needs a Sharding"):
        jg.empty_cache((4, 32), "F16", sharding=spec("a"))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("in_context", [False, True])
def test_empty_cache(transform, in_context):
    def caches():
        shape, sharding = (2, 3, 2, 32), named("a - b")
        scaled = jg.empty_cache(shape, "F8_E4M3", scale=2, sharding=sharding)
        arrays = jg.empty_cache(shape, "F16", sharding=sharding), scaled.data, scaled.scale
        assert list(map(spec_of, arrays)) == ["a - b -", "a - b -", "a - - -"]
        return arrays

    with jax.set_mesh(cpu_mesh() if in_context else None):
        arrays = transform(caches)()
    parts = [np.asarray(array.addressable_data(3)) for array in arrays]
    assert [part.shape for part in parts] == [(1, 3, 1, 32), (1, 3, 1, 32), (1, 3, 1, 1)]
    assert [np.unique(part).tolist() for part in parts] == [[0], [0], [2]]


def test_an_empty_cache_splits_only_between_blocks():
    with pytest.raises(ValueError, match=r"empty_cache: .* between Q8_0 blocks of 32 values"):
        jg.empty_cache((4, 32), "Q8_0", sharding=named("- a"))
