"""Gradients of split operands, against JAX's own of the decoded weights on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal, unit_weights
from fusion import experts
from gradient_cases import CHOSEN, IDS, attend
from limits import MESH_LIMIT
from meshes import cpu_mesh, on_cpu, place, run, spec_of  # noqa: F401

import jaxggml as jg
from jaxggml.testing import assert_nmse

X = normal((4, 64))


@pytest.fixture(autouse=True)
def exact():
    with jax.default_matmul_precision("highest"):
        yield


def gradient(function):
    """With respect to all but the first argument, which holds the weights."""
    return jax.grad(lambda floats, w: jnp.sum(function(w, *floats) ** 2))


def check(ours, plain, weights, values, floats, specs):
    mesh = cpu_mesh()
    placed = tuple(place(mesh, x, text) for x, text in zip(floats, specs, strict=True))
    with jax.set_mesh(mesh):
        gradients, found = run(gradient(ours), placed, weights)
    assert set(found) <= {"all-reduce"}
    assert list(map(spec_of, gradients)) == list(map(spec_of, placed))
    for actual, expected in zip(gradients, jax.jit(gradient(plain))(floats, values), strict=True):
        assert_nmse(actual, expected, MESH_LIMIT)


def mlp(w, x, gain, bias):
    hidden = jg.mul_mat(w[0], jg.rms_norm(x, gain), gate=w[1])
    return jg.mul_mat(w[2], hidden, bias=bias)


def plain_mlp(w, x, gain, bias):
    x *= gain * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
    return (jax.nn.silu(x @ w[1].T) * (x @ w[0].T)) @ w[2].T + bias


def mlp_weights():
    made = [unit_weights("Q4_0", (64, 64), seed) for seed in range(3)]
    specs = zip(made, ["a -", "a -", "- a"], strict=True)
    return [place(cpu_mesh(), w, text) for (w, _), text in specs], [v for _, v in made]


@pytest.mark.parametrize(
    "ours", [mlp, jg.fuse(mlp), jax.vmap(mlp, (None, 0, None, None))], ids=["plain", "fuse", "vmap"]
)
def test_a_tensor_and_data_parallel_mlp(ours):
    check(ours, plain_mlp, *mlp_weights(), (X, normal(64, 2), normal(64, 3)), ["b", "", ""])


def test_a_gradient_for_each_example():
    (w, values), floats = mlp_weights(), (normal(64, 2), normal(64, 3))

    def each(function):
        return jax.vmap(lambda x, w: gradient(function)((x, *floats), w), (0, None))

    with jax.set_mesh(mesh := cpu_mesh()):
        if jax.__version_info__ < (0, 11):
            with pytest.warns(UserWarning, match="JAX 0.10 gathers"):
                gradients, found = run(each(mlp), place(mesh, X, "b"), w)
        else:
            gradients, found = run(each(mlp), place(mesh, X, "b"), w)
    assert not any(name.startswith("u8") for name in found.get("all-gather", []))
    for actual, expected in zip(gradients, jax.jit(each(plain_mlp))(X, values), strict=True):
        assert_nmse(actual, expected, MESH_LIMIT)


def test_a_gradient_for_each_example_with_whole_weights():
    (w, values), mesh = unit_weights("Q4_0", (64, 64)), cpu_mesh()
    each = jax.vmap(jax.grad(lambda x: jnp.sum((jg.mul_mat(w, x) @ w) ** 2) / 2))
    with jax.set_mesh(mesh):
        y, found = run(each, place(mesh, X, "ab"))
    assert (spec_of(y), found) == ("ab -", {})
    assert_nmse(y, X @ np.linalg.matrix_power(values.T @ values, 2), MESH_LIMIT)


def test_linear_transpose():
    (w, values), mesh = unit_weights("Q4_0", (64, 64)), cpu_mesh()
    w, x = place(mesh, w, "a b"), place(mesh, X, "- b")
    with jax.set_mesh(mesh):
        (y,) = jax.linear_transpose(lambda x: jg.mul_mat(w, x), x)(place(mesh, X, "- a"))
    assert_nmse(y, X @ values, MESH_LIMIT)


def test_experts_on_one_axis_and_their_rows_on_another():
    given, values = experts(4, 64, 64, shared=True)
    specs = {"gate": "a b", "up": "a b", "down": "a - b"}
    specs |= {"shared_gate": "b", "shared_up": "b", "shared_down": "- b"}
    placed = {name: place(cpu_mesh(), w, specs[name]) for name, w in given.items()}

    def ours(w, x, shares, bias):
        return jg.moe(x, shares, IDS, **w, down_bias=bias)

    def plain(w, x, shares, bias):
        def block(gate, up, down):
            return (jax.nn.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT

        routed = block(w["gate"], w["up"], w["down"]) + bias[:, None]
        shared = block(w["shared_gate"], w["shared_up"], w["shared_down"])
        return jnp.einsum("tk,tke,etd->td", shares, CHOSEN, routed) + shared

    floats = normal((5, 64)), normal((5, 2), 2), normal((4, 64), 3)
    check(ours, plain, placed, values, floats, ["", "", "a"])


def test_attention_by_sequence_and_head():
    floats = normal((2, 3, 4, 32)), normal((2, 3, 2, 32), 2), normal((2, 3, 2, 32), 3), normal(4, 4)
    check(
        lambda _, q, k, v, sinks: jg.flash_attn(q, k, v, sinks=sinks, is_causal=True),
        lambda _, q, k, v, sinks: attend(q, k, v, np.tri(3, dtype=bool), sinks)[0],
        None,
        None,
        floats,
        ["a - b", "a - b", "a - b", "b"],
    )
