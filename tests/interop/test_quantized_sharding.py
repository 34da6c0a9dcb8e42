"""`quantized` on an Explicit mesh, where the traced code fixes every result's sharding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal
from jax.sharding import auto_axes
from limits import LIMIT, MESH_LIMIT
from meshes import cpu_mesh, on_cpu, place, run, spec, spec_of  # noqa: F401

import jaxggml as jg
from jaxggml.testing import assert_nmse, random_weights, reference

IDS = np.array([5, 0, 2, 7])


def heads_in(w, x):
    kernel = w.T.reshape(4, 32, 8)
    return jnp.einsum("thd,hdn->tn", x.reshape(4, 4, 32), kernel, out_sharding=spec("a -"))


def as_flax_looks_up(w, x):
    ids = jax.reshard(IDS, spec("a"))
    return x + auto_axes(lambda w, i: jnp.take(w, i, axis=0), out_sharding=spec("a -"))(w, ids)


def scanned(w, x):
    return jax.lax.map(lambda m: x @ m.T, w)


# The function, the weights' shape and split, and the activations' split.
CASES = {
    "rows": (lambda w, x: x @ w.T, (8, 128), "b -", "a -"),
    "columns": (lambda w, x: jnp.dot(x, w.T, out_sharding=spec("a -")), (8, 128), "- b", "a b"),
    "heads out": (lambda w, x: jnp.tensordot(x, w.T.reshape(128, 2, 4), 1), (8, 128), "b -", "a -"),
    "heads in": (heads_in, (8, 128), "- b", "a b"),
    "experts": (lambda w, x: jnp.einsum("tk,enk->ten", x, w), (2, 8, 128), "b - -", "a -"),
    "one layer": (lambda w, x: x @ w[1].T, (3, 8, 128), "- b -", "a -"),
    "scan": (scanned, (3, 8, 128), "- b -", "a -"),
    "lookup": (lambda w, x: x + w.at[IDS].get(out_sharding=spec("a -")), (8, 128), "b -", "a -"),
    "lookup on Auto axes": (as_flax_looks_up, (8, 128), "b -", "a -"),
    "lookup of columns": (lambda w, x: x + jnp.take(w, IDS, axis=0), (8, 128), "- b", "- b"),
    "reshard": (lambda w, x: x @ jax.reshard(w.T, spec("- b")), (8, 128), "- -", "a -"),
}


@pytest.mark.parametrize("name", CASES)
def test_weights_stay_where_they_are(name):
    function, shape, w_spec, x_spec = CASES[name]
    w = random_weights("Q4_0", shape, rms=0.1)
    with jax.set_mesh(mesh := cpu_mesh()), jax.default_matmul_precision("highest"):
        x, floats = place(mesh, normal((4, 128)), x_spec), np.float32(reference.dequantize(w))
        y, found = run(jg.quantized(function, strict=True), place(mesh, w, w_spec), x)
        expected = jax.jit(function)(place(mesh, floats, w_spec), x)
    assert not [kind for kinds in found.values() for kind in kinds if kind.startswith("u8")]
    assert "lookup" in name or set(found) <= {"all-reduce"}
    assert spec_of(y) == spec_of(expected)
    assert_nmse(y, expected, MESH_LIMIT)


def test_a_product_on_auto_axes_warns_as_the_operations_do():
    w, x = random_weights("Q4_0", (8, 128), rms=0.1), normal((4, 128))
    product = auto_axes(lambda w, x: x @ w.T, out_sharding=spec("- -"))
    with jax.set_mesh(mesh := cpu_mesh()), pytest.warns(Warning, match="on Auto mesh axes"):
        y = jax.jit(jg.quantized(product, strict=True))(place(mesh, w, "b -"), x)
    assert_nmse(y, reference.mul_mat(w, x), LIMIT[None])
