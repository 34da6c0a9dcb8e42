"""`quantized`, on code in plain JAX. Each result is compared with that code's on float weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal, on_one_cpu_path, primitives
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P
from limits import LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, random_weights, reference

X, IDS = normal((3, 64)), np.array([[4, 0], [1, 4]])


def matrix(*shape, qtype="Q4_0", seed=0):
    """Weights with a different scale for each row, so that a misplaced scale shows."""
    w = random_weights(qtype, shape, seed=seed, rms=1 / 8)
    return jg.QuantizedArray(w.data, qtype, w.scale * (2 + normal((*shape[:-1], 1), 3) / 4))


def floats(w):
    return np.float32(reference.dequantize(w))


def operations(function, *args):
    """Those of ours that it binds, and XLA's products."""
    names = primitives(function, *args)
    return {n.removeprefix("jaxggml_") for n in names if n.startswith("jaxggml_") or "dot" in n}


def check(function, w, *args, uses="mul_mat"):
    run = jg.quantized(function, strict=True)
    with jax.default_matmul_precision("highest"):
        y, expected = jax.jit(run)(w, *args), jax.jit(function)(floats(w), *args)
        assert uses is None or operations(run, w, *args) == set(uses.split())
    assert y.dtype == expected.dtype
    assert_nmse(y, expected, LIMIT["highest"])


def linear(w, x):
    return jnp.dot(x, w.T)


@on_one_cpu_path("cpu-plain")
def test_a_product_is_our_kernel_and_nothing_else(backend):
    w, x = matrix(24, 256, qtype="Q4_K"), normal((3, 256))
    run = jg.quantized(linear)
    assert primitives(run, w, x).count("jaxggml_mul_mat") == 1
    assert_array_equal(run(w, x), jg.mul_mat(w, x))
    assert_array_equal(jax.jit(jg.quantized(jnp.dot))(x, w.T), jg.mul_mat(w, x))
    assert_nmse(run(w, x), reference.mul_mat(w, x), LIMIT[None])
    exact = jg.quantized(lambda w: jnp.dot(x, w.T, precision="highest"))(w)
    assert_nmse(exact, reference.mul_mat(w, x), LIMIT["highest"])


@pytest.mark.parametrize(
    ("formula", "w_shape", "x_shape"),
    [
        ("nk,k->n", (5, 64), (64,)),
        ("k,tk->t", (64,), (3, 64)),
        ("nk,kab->bna", (5, 64), (64, 2, 3)),
        ("hdk,btk->bhtd", (2, 5, 64), (4, 3, 64)),
        ("enk,tek->ten", (2, 5, 64), (3, 2, 64)),
        ("nek,etk->etn", (5, 2, 64), (2, 3, 64)),
        ("enk,tek->tn", (2, 5, 64), (3, 2, 64)),
        ("nk,nk->n", (5, 64), (5, 64)),
    ],
)
def test_einsum(formula, w_shape, x_shape):
    check(lambda w, x: jnp.einsum(formula, w, x), matrix(*w_shape), normal(x_shape))


@pytest.mark.parametrize(
    ("formula", "x_shape"), [("enk,ten->tk", (3, 2, 5)), ("enk,tn->tek", (3, 5))]
)
def test_sums_across_blocks(formula, x_shape):
    check(lambda w, x: jnp.einsum(formula, w, x), matrix(2, 5, 64), normal(x_shape), uses=None)


LAYOUTS = {
    "weights on the left": lambda w, x: lax.dot_general(w, x, (([1], [1]), ([], []))),
    "heads out": lambda w, x: jnp.einsum("tk,khd->htd", x, w.T.reshape(64, 2, 6)),
    "heads in": lambda w, x: jnp.einsum("tdh,nhd->tn", x.reshape(3, 16, 4), w.reshape(12, 4, 16)),
    "permuted rows": lambda w, x: w.reshape(3, 4, 64).swapaxes(0, 1).reshape(12, 64) @ x.T,
    "axes of one": lambda w, x: x @ w[None, :, None].squeeze(2).mT,
    "strided slice": lambda w, x: x @ w.T[:, 1:11:3],
    "split": lambda w, x: jnp.subtract(*(x @ half for half in jnp.split(w.T, 2, 1))),
    "unstack": lambda w, x: sum(i * x @ m.T for i, m in enumerate(w.reshape(3, 4, 64))),
    "dynamic slice": lambda w, x: x @ lax.dynamic_slice_in_dim(w, x.argmax() % 16, 4).T,
    "marks": lambda w, x: linear(checkpoint_name(lax.stop_gradient(w.copy()), "w"), x),
    "barrier": lambda w, x: linear(*lax.optimization_barrier((w, x))),
    "integers": lambda w, x: linear(w, (4 * x).astype(jnp.int8)),
    "vmap over tokens": lambda w, x: jax.vmap(lambda row: w @ row)(x),
    "vmap over both": lambda w, x: jax.vmap(jnp.dot)(w.reshape(3, 4, 64), x),
    "unused work": lambda w, x: (jnp.abs(w), linear(w, x))[1],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name):
    check(LAYOUTS[name], matrix(12, 64), X)


@pytest.mark.parametrize("seed", range(8))
def test_random_transposes_and_reshapes(seed):
    rng = np.random.default_rng(seed)
    order, factors = rng.permutation(6), np.array([2, 3, 2, 5, 4, 16])
    summed = [i for i, axis in enumerate(order) if axis >= 4 or rng.random() < 0.3]

    def function(w, x):
        axes = list(range(1, x.ndim)), summed
        return jnp.tensordot(x, w.reshape(factors).transpose(order), axes)

    check(function, matrix(6, 10, 64), normal((3, *factors[order][summed])))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_casts_only_choose_the_type_of_the_result(dtype):
    w, x = matrix(12, 64), X.astype(dtype)
    for run in jg.quantized(lambda w, x: x @ w.astype(dtype).T), jg.quantized(linear, dtype=dtype):
        assert operations(run, w, x) == {"mul_mat"}
        assert run(w, x).dtype == dtype
        assert_array_equal(run(w, x), jg.mul_mat(w, x))
    assert jg.quantized(linear)(w, x).dtype == np.float32


LOOKUPS = {
    "index": lambda w, ids: w[ids],
    "take": lambda w, ids: jnp.take(w, ids, axis=0),
    "take, clipped": lambda w, ids: jnp.take(w, ids, axis=0, mode="clip"),
    "take, filled": lambda w, ids: jnp.take(w, ids, axis=0, fill_value=7),
    "columns": lambda w, ids: w.T[:, ids],
    "heads": lambda w, ids: w.reshape(5, 4, 16)[ids].astype(jnp.bfloat16),
    "one": lambda w, ids: w[ids[0, 0]],
    "vmap": lambda w, ids: jax.vmap(lambda i: w[i])(ids.ravel()),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_treat_bad_ids_as_jax_does(name):
    w, ids, run = matrix(5, 64), np.array([[3, -1], [5, -9]]), jg.quantized(LOOKUPS[name])
    assert_array_equal(jax.jit(run)(w, ids), jax.jit(LOOKUPS[name])(w.dequantize(), ids))
    assert operations(run, w, ids) == {"dequantize" if name == "one" else "get_rows"}


@pytest.mark.parametrize("fill", [{"mode": "clip"}, {"fill_value": 0}])
def test_chosen_experts_stay_in_blocks(fill):
    def function(w, x, ids):
        return jnp.einsum("tk,tenk->ten", x, jnp.take(w, ids, axis=0, **fill))

    check(function, matrix(4, 6, 64), X[:2], IDS)


def test_ragged_dot():
    sizes = np.int32([2, 0, 1])
    check(lambda w, x: lax.ragged_dot(x, w.mT, sizes), matrix(3, 6, 64), X, uses="mul_mat_id")
    check(lambda w, x: lax.ragged_dot(x, w, sizes), matrix(3, 64, 32), X, uses=None)


def layer(w, x):
    return jnp.tanh(linear(w, x))


@jax.custom_jvp
def with_jvp(w, x):
    return layer(w, x)


@jax.custom_vjp
def with_vjp(w, x):
    return layer(w, x), x.sum()


# Not the true derivatives, so that a test can tell that they are used.
with_jvp.defjvp(lambda primals, tangents: (layer(*primals), 3 * linear(primals[0], tangents[1])))
with_vjp.defvjp(
    lambda w, x: ((layer(w, x), x.sum()), (w, x)),
    lambda saved, g: (g[0].T @ saved[1], 3 * g[0] @ saved[0] + g[1]),
)


def scanned(w, x, **options):
    return lax.scan(lambda x, m: (layer(m, x), None), x, w, **options)[0]


def while_loop(w, x):
    def step(carry):
        i, w, x = carry
        return i + 1, w, layer(w[i], x)

    return lax.while_loop(lambda carry: carry[0] < 3, step, (0, w, x))[2]


def ragged_loops(w, x):
    def one(count, row):
        return lax.fori_loop(0, count, lambda _, row: layer(w[0], row), row)

    return jax.vmap(one)(jnp.arange(3), x)


NESTED = {
    "jit": lambda w, x: jax.jit(lambda w: jax.jit(jnp.dot)(x, jax.jit(jnp.transpose)(w)))(w[1]),
    "scan": scanned,
    "scan backwards": lambda w, x: scanned(w, x, reverse=True, unroll=2),
    "scan over a middle axis": lambda w, x: scanned(
        w.reshape(3, 2, 32, 64).swapaxes(0, 1)[:, 1:].reshape(2, 64, 64), x
    ),
    "scan over rows": lambda w, x: lax.map(lambda row: x @ row, w[0]),
    "scan with a constant": lambda w, x: lax.map(lambda row: layer(w[2], row), x),
    "scan with a carry": lambda w, x: lax.scan(lambda m, row: (m, layer(m, row)), w[0], x)[1],
    "scan that hands on": lambda w, x: scanned(lax.map(jnp.transpose, w).mT, x),
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, linear, layer, w[0], x),
    "switch": lambda w, x: lax.switch(x.argmax(), [lambda: x, lambda: layer(w[1], x)]),
    "remat": lambda w, x: jax.checkpoint(scanned)(w, x),
    "custom_jvp": lambda w, x: with_jvp(w[0], x),
    "custom_vjp": lambda w, x: with_vjp(w[0], x)[0],
    "custom_vjp in scan": lambda w, x: lax.scan(lambda x, m: with_vjp(m, x), x, w)[0],
}
LOOPS = {"while": while_loop, "while under vmap": ragged_loops}


@pytest.mark.parametrize("name", NESTED | LOOPS)
def test_nested_functions(name):
    check((NESTED | LOOPS)[name], matrix(3, 64, 64), X)


@pytest.mark.parametrize("name", ["scan", "remat", "custom_jvp", "custom_vjp"])
def test_a_gradient_inside(name):
    gradient = jax.grad(lambda w, x: NESTED[name](w, x).sum(), 1)
    check(gradient, matrix(3, 64, 64), X, uses=None)


@pytest.mark.parametrize(
    "name", ["jit", "scan", "cond", "remat", "custom_jvp", "custom_vjp", "custom_vjp in scan"]
)
def test_a_gradient_outside(name):
    w, run = matrix(3, 64, 64), jg.quantized(NESTED[name], strict=True)

    def gradient(function):
        return jax.jit(jax.grad(lambda w, x: (function(w, x) * X[::-1]).sum(), 1))

    with jax.default_matmul_precision("highest"):
        assert_nmse(gradient(run)(w, X), gradient(NESTED[name])(floats(w), X), LIMIT["highest"])
    assert "dequantize" not in operations(gradient(run), w, X)


def test_forward_mode_keeps_a_custom_rule():
    w, run = matrix(12, 64), jg.quantized(with_jvp, strict=True)
    _, slope = jax.jvp(lambda x: run(w, x), [X], [X[::-1]])
    assert_nmse(slope, 3 * reference.mul_mat(w, X[::-1]), LIMIT[None])


def test_the_gradient_of_a_scale():
    w = matrix(5, 64)

    def loss(w):
        return jnp.sum(linear(w, X + w[IDS[0, :1]]) ** 2)

    def gradient(function, make):
        return jax.jit(jax.grad(lambda scale: function(make(scale))))(w.scale)

    def blocks(scale):
        return jg.QuantizedArray(w.data, w.qtype, scale)

    with jax.default_matmul_precision("highest"):
        expected = gradient(loss, lambda scale: scale * floats(blocks(None)))
        assert_nmse(gradient(jg.quantized(loss, strict=True), blocks), expected, LIMIT["highest"])
    for custom in with_jvp, lambda w, x: with_vjp(w, x)[0]:
        with pytest.raises(NotImplementedError, match=r"the scale of args\[0\] cannot be diff"):
            gradient(jg.quantized(lambda w, custom=custom: custom(w, X).sum()), blocks)


def test_transformations_outside():
    w, run = matrix(3, 6, 64), jg.quantized(linear, strict=True)
    expected = reference.mul_mat(w, X[:, None])[:, 0]
    assert_nmse(jax.vmap(run)(w, X), expected, LIMIT[None])
    assert_nmse(lax.map(lambda pair: run(*pair), (w, X)), expected, LIMIT[None])
    assert_nmse(jg.fuse(run)(w[0], X), reference.mul_mat(w[0], X), LIMIT[None])
    tokens = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, 64"), np.float32)
    assert str(jax.eval_shape(run, w[0], tokens).shape) == "(t, 6)"
    assert run(w[0], X[:0]).shape == (0, 6)
    assert run(w[0, :0], X).shape == (3, 0)
    assert jg.quantized(lambda w: w[:0].reshape(2, 0, 64), strict=True)(w).shape == (2, 0, 64)
    with jax.checking_leaks():
        assert_nmse(run(w[0], X), reference.mul_mat(w[0], X), LIMIT[None])
    with jax.enable_x64():
        check(lambda w, x, ids: linear(w[1], x + w[0][ids]), w, X[:2], IDS, uses="mul_mat get_rows")


def test_under_shard_map():
    mesh, w = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,)), matrix(3, 64, 64)
    run = jg.quantized(scanned, strict=True)
    y = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=(P(), P("i")), out_specs=P("i")))(w, X)
    assert_nmse(y, jax.jit(run)(w, X), LIMIT["highest"])


def test_arguments_and_results_may_be_anything():
    def function(params, name, *, times):
        return {"y": times * linear(params[name], X), "params": params, "name": name}

    w = matrix(12, 64)
    result = jg.quantized(function, strict=True)({"w": w}, "w", times=2)
    assert result["name"] == "w"
    assert result["params"]["w"] is w
    assert_array_equal(result["y"], 2 * jg.mul_mat(w, X))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda w: linear(w + 1, X), r"add at .*test_quantized\.py.* has no quantized form"),
        (lambda w: linear(w[:, :32], X[:, :32]), "cuts the axis that the weight's blocks"),
        (lambda w: X[:, :48] @ w.reshape(48, 16).reshape(16, 48).T, "mixes the weight's axes"),
        (lambda w: w.reshape(12, 2, 32) @ X[0, :32], "sums over a part of the axis"),
        (lambda w: w @ w.T, "multiplies two quantized weights"),
        (lambda w: 1 + w.astype(int), "casts to int32"),
        (lambda w: lax.fori_loop(0, 2, lambda _, m: 2 * m, w), "a loop changes it"),
        (
            lambda w: jax.vmap(lambda x: lax.cond(x[0] > 0, lambda: w @ x, lambda: x[:12]))(X),
            "repeats the weight",
        ),
        (lambda w: w.T, "the function returns it"),
        (lambda w: w.astype(jnp.bfloat16), "the function returns it"),
    ],
)
def test_anything_else_warns_or_fails(function, reason):
    w, name = matrix(12, 64), r"quantized: args\[0\]\['up'\] \(Q4_0, .*\)"
    with pytest.warns(RuntimeWarning, match=f"{name} is dequantized, because .*{reason}"):
        y = jg.quantized(lambda p: function(p["up"]))({"up": w})
    assert_nmse(y, function(w.dequantize()), LIMIT["highest"])
    with pytest.raises(ValueError, match=f"{name} would be dequantized, because .*{reason}"):
        jg.quantized(lambda p: function(p["up"]), strict=True)({"up": w})


def test_scale_tiles_are_not_cut():
    w = jg.QuantizedArray(random_weights("F8_E4M3", (256, 64)).data, "F8_E4M3", [[1], [2]])
    check(lambda w, x: jnp.einsum("tk,hdk->thd", x, w.reshape(4, 64, 64)), w, X)
    check(lambda w, x: linear(w[128:], x), w, X)
    with pytest.raises(ValueError, match="cuts the tiles of the weight's scale"):
        jg.quantized(lambda w: linear(w[100:], X), strict=True)(w)


def test_refuses():
    with pytest.raises(TypeError, match="quantized: needs a function, got 3"):
        jg.quantized(3)
    with pytest.raises(TypeError, match=r"quantized: .*float type of 16 bits or more, got int32"):
        jg.quantized(linear, dtype=np.int32)
