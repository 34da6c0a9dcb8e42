"""`fuse` above sharding: one native call between two collectives."""

import functools

import everyday
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal, unit_weights
from fusion import calls_of
from meshes import cpu_mesh, on_cpu, place, run, spec, spec_of  # noqa: F401
from tiny_llama import random_model, write_model

import jaxggml as jg
from jaxggml import models
from jaxggml.testing import assert_nmse, reference


@pytest.fixture(autouse=True)
def exact():
    with jax.default_matmul_precision("highest"):
        yield


def assert_like_unfused(function, *args, limit=1e-11):
    """The same values, types and communication. Gives the collectives."""
    (results, found), (expected, wanted) = run(jg.fuse(function), *args), run(function, *args)
    for y, own in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        assert spec_of(y) == spec_of(own)
        assert_nmse(y, np.asarray(own, np.float64), limit)
    assert found == wanted
    return found


@pytest.mark.parametrize("gemma", [False, True])
def test_everyday_layers_split_by_heads_and_sequences(gemma):
    mesh, (layers, x, caches, position) = cpu_mesh(), everyday.operands(2, batch=2)
    splits = dict.fromkeys(["q", "k", "v", "gate", "up"], "b -") | {"o": "- b", "down": "- b"}
    layers = [
        {name: place(mesh, w, splits.get(name, "")) for name, w in own.items()} for own in layers
    ]
    caches = jax.tree.map(lambda cache: place(mesh, cache, "a - b"), caches)
    function, operands = (
        functools.partial(everyday.decoder, gemma=gemma),
        (layers, place(mesh, x, "a"), caches, position),
    )
    with jax.set_mesh(mesh):
        found = assert_like_unfused(function, *operands, limit=1e-8)
        calls = calls_of(jg.fuse(function), *operands)
    assert (list(found), len(found["all-reduce"])) == (["all-reduce"], 4)
    assert len(calls) == 4 + gemma  # Gemma ends with a norm.
    assert calls[1].endswith(f"mul_mat+{'geglu' if gemma else 'swiglu'} mul_mat")


def test_a_model_makes_one_call_between_collectives(tmp_path):
    write_model(tmp_path / "model.gguf", *random_model(), ("F16",))
    mesh = jax.make_mesh((2,), ("tensor",), devices=jax.devices("cpu")[:2])
    model, _ = models.load(tmp_path / "model.gguf", mesh=mesh, tensor_axis="tensor")
    operands = model, np.zeros((1, 1), np.int32), model.cache(1, 16)
    calls = calls_of(lambda model, tokens, cache: model(tokens, cache), *operands)
    attention = "norm+mul_mat " * 3 + "rope_store flash_attn mul_mat"
    assert calls == [attention, "norm+mul_mat+swiglu mul_mat"] * 2 + ["norm+mul_mat"]


MOVES = {
    "a whole operand is sliced": (1, lambda y, whole: y * whole[0]),
    "a sum along the split axis": (2, lambda y, whole: y - y.sum(-1, keepdims=True)),
    "a gather": (2, lambda y, whole: jax.reshard(jax.reshard(y, spec("- -")) * 2, spec("a b"))),
    "a reversal of whole rows": (1, lambda y, whole: y.reshape(4, 4, 16)[..., ::-1].reshape(4, 64)),
    "a transpose and back": (1, lambda y, whole: jnp.tanh(y.T).T),
}


@pytest.mark.parametrize("move", MOVES)
def test_only_communication_ends_a_run(move):
    (count, between), mesh = MOVES[move], cpu_mesh()
    w = unit_weights("Q8_0", (64, 64))[0]

    def function(first, second, x, whole):
        return between(x @ first.T, whole) @ second.T

    operands = (
        place(mesh, w, "b -"),
        place(mesh, w, "- b"),
        place(mesh, normal((4, 64)), "a"),
        normal((4, 64), 2),
    )
    with jax.set_mesh(mesh):
        assert_like_unfused(function, *operands)
        assert len(calls_of(jg.fuse(function), *operands)) == count


@pytest.mark.parametrize("inside", [False, True])
def test_collectives_in_a_shard_map_of_ones_own(inside):
    mesh, x = cpu_mesh((4,), ("a",)), normal((2, 128))
    w = jg.quantize(normal((128, 128), 2) / 8, "Q8_0")
    values = reference.dequantize(w)

    def local(up, down, x):
        for _ in range(2):
            x = x + jax.lax.psum(jnp.tanh(jg.rms_norm(x) @ up.T) @ down.T, "a")
        return x

    mapped = functools.partial(
        jax.shard_map, in_specs=(spec("a -"), spec("- a"), spec("")), out_specs=spec("")
    )
    function = mapped(jg.fuse(local)) if inside else jg.fuse(mapped(local))
    operands, expected = (
        (place(mesh, w, "a -"), place(mesh, w, "- a"), place(mesh, x)),
        np.float64(x),
    )
    for _ in range(2):
        expected = expected + np.tanh(reference.rms_norm(expected) @ values.T) @ values.T
    with jax.set_mesh(mesh):
        assert_nmse(jax.jit(function)(*operands), expected, 1e-13)
        assert calls_of(function, *operands) == ["norm+mul_mat elementwise mul_mat"] * 2


def test_split_arrays_beside_operations_on_no_mesh():
    def function(split, x):
        return everyday.rms_norm(split, 2.0) + jg.rms_norm(jnp.tanh(jg.rms_norm(x)))

    mesh, x = cpu_mesh((1,), ("a",)), normal((4, 8))
    y = jg.fuse(functools.partial(function, x=x))(place(mesh, x, "a"))
    assert spec_of(y) == "a -"
    assert_nmse(
        y, 2 * reference.rms_norm(x) + reference.rms_norm(np.tanh(reference.rms_norm(x))), 1e-13
    )


def test_indexing_with_out_sharding():
    mesh, (w, values), x = cpu_mesh(), unit_weights("F32", (8, 32)), normal((4, 32))

    @jg.fuse
    def function(w, x, ids):
        y = jg.mul_mat(w, x)
        return 2 * y.at[ids].get(mode="clip", out_sharding=jax.typeof(y).sharding)

    y = function(place(mesh, w, "a -"), place(mesh, x), place(mesh, np.int32([3, -3])))
    assert_nmse(y, 2 * (x @ values.T)[[3, 1]], 1e-12)


def test_empty_operands():
    mesh, w = cpu_mesh(), unit_weights("Q8_0", (64, 64))[0]

    def function(w, x, angles, nothing):
        y = jg.rope((x @ w.T).reshape(4, 2, 32), angles, angles).reshape(4, 64)
        return y + nothing.sum(-1, keepdims=True)

    empty = np.zeros((4, 0), np.float32)
    operands = place(mesh, w, "b -"), place(mesh, normal((4, 64))), empty, place(mesh, empty)
    with jax.set_mesh(mesh):
        assert_like_unfused(function, *operands)
        gradients = jax.jit(jax.grad(lambda *x: function(operands[0], *x).sum(), (0, 1)))
        assert [g.shape for g in gradients(*operands[1:])] == [(4, 64), (4, 0)]
