"""`fuse` with the rest of JAX, inside it and around it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal, on_each_platform, primitives, quick_jit, unit_weights
from fusion import calls_of, gains, run_fused
from jax.sharding import PartitionSpec
from limits import GRADIENT_LIMIT
from numpy.testing import assert_allclose, assert_array_equal

import jaxggml as jg
from jaxggml._ops.low_rank import low_rank
from jaxggml.testing import assert_nmse
from jaxggml.testing.reference import rms_norm

MERGED = "norm+mul_mat+residual"
X = 3 * normal((2, 32))


def layer(w, x):
    return x + 0.5 * jg.mul_mat(w, jg.rms_norm(x), precision="highest")


def in_numpy(values, x):
    return x + 0.5 * rms_norm(x) @ values.T


@pytest.fixture(scope="module")
def stack():
    return unit_weights("Q8_0", (3, 32, 32))


@pytest.fixture(scope="module")
def matrix():
    return unit_weights("Q8_0", (32, 32))


def test_eager_and_under_jit(backend):
    (w, values), fused = unit_weights("Q8_0", (32, 32)), jg.fuse(layer)
    with jax.disable_jit():
        results = [fused(w, X)]
    for y in [*results, fused(w, X), jax.jit(fused)(w, X)]:
        assert_nmse(y, in_numpy(values, X), 1e-13)
    assert calls_of(fused, w, X) == ([] if backend.endswith("plain") else [MERGED])


def test_other_platforms_get_plain_jax(matrix):
    traced = jax.jit(jg.fuse(layer)).trace(matrix[0], X)
    for platform in ("rocm", "tpu"):
        assert "custom_call" not in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("axes", [(0, None), (None, 1), (0, 1)])
def test_vmap_outside_and_inside(stack, axes):
    (w, values), x = stack, normal((1, 3, 32))
    operands = w if axes[0] == 0 else w[0], x if axes[1] else x[:, 0]
    expected = [in_numpy(values[i * (axes[0] == 0)], x[:, i * bool(axes[1])]) for i in range(3)]
    for function in (jax.vmap(jg.fuse(layer), axes), jg.fuse(jax.vmap(layer, axes))):
        assert_nmse(function(*operands), np.stack(expected), 1e-13)
        assert calls_of(function, *operands) == [MERGED] or not axes[1]


def test_vmap_leaves_alone_what_does_not_depend_on_the_batch():
    both = jg.fuse(lambda x, y: (jg.rms_norm(x), jg.rms_norm(y)))
    mapped, single = jax.vmap(both, (0, None), (0, None))(X, X[0])
    assert_nmse(mapped, rms_norm(X), 1e-13)
    assert_nmse(single, rms_norm(X[0]), 1e-13)


def test_scan_outside_and_inside(stack):
    w, values = stack
    expected = in_numpy(values[2], in_numpy(values[1], in_numpy(values[0], X)))

    def over_layers(step):
        return lambda w, x: jax.lax.scan(lambda x, w: (step(w, x), None), x, w)[0]

    for function, calls in [
        (over_layers(jg.fuse(layer)), [MERGED]),
        (jg.fuse(over_layers(layer)), [MERGED]),
        (jg.fuse(over_layers(jg.fuse(layer))), [MERGED]),
    ]:
        assert_nmse(function(w, X), expected, 1e-13)
        assert calls_of(function, w, X) == calls


def test_cond_between_two_runs(matrix):
    w, values = matrix

    @jg.fuse
    def function(w, x, twice):
        x = jax.lax.cond(twice, jg.fuse(layer), lambda w, x: x, w, layer(w, x))
        return jg.rms_norm(x)

    once = in_numpy(values, X)
    assert_nmse(function(w, X, False), rms_norm(once), 1e-13)
    assert_nmse(function(w, X, True), rms_norm(in_numpy(values, once)), 1e-13)


def test_a_run_goes_through_jit_and_fuse_and_past_unrelated_work(matrix):
    def function(w, x):
        y = jax.jit(layer)(w, jg.fuse(layer)(w, x))
        return layer(w, y), jg.rms_norm(y, jnp.exp(x[0]))

    (w, values), x = matrix, X[:1]
    (y, normed), calls = run_fused(function, w, x)
    twice = in_numpy(values, in_numpy(values, x))
    assert_nmse(y, in_numpy(values, twice), 1e-13)
    assert_nmse(normed, rms_norm(twice, np.exp(x[0])), 1e-13)
    assert calls == [" ".join([MERGED] * 3 + ["rms_norm"])]


@pytest.mark.parametrize(
    ("move", "moves_bytes"),
    [
        (lambda x: x.reshape(3, 1, 2, 4)[:, 0], False),
        (lambda x: x[None].swapaxes(0, 1), False),
        (lambda x: x[1], False),
        (lambda x: x.astype(np.float16), False),
        (lambda x: x.swapaxes(0, 1), True),
        (lambda x: x[::-1], True),
        (lambda x: x.ravel()[1:], True),  # Kernels need their operands aligned.
        (lambda x: jax.lax.reshape(x, (6, 4), (1, 0, 2)), True),
        (lambda x: jax.lax.broadcast_in_dim(x, (3, 2, 4), (1, 0, 2)), True),
    ],
)
def test_views_need_no_step(move, moves_bytes):
    x = normal((2, 3, 4))
    y, calls = run_fused(lambda x: jg.rms_norm(move(jg.rms_norm(x)), eps=1), x)
    assert_nmse(y, rms_norm(move(np.float32(rms_norm(x))), eps=1), 4e-7)
    assert (calls != ["rms_norm rms_norm"]) == moves_bytes


def test_closures_keywords_and_pytrees(matrix):
    w, values = matrix

    @jax.jit
    def outer(x, factor):
        @jg.fuse
        def inner(tree, *, gain):
            return {"y": x + factor * (jg.rms_norm(tree["x"][0], gain) @ w.T), "none": None}

        return inner({"x": [2 * x]}, gain=gains(32))

    for factor in (2.0, 3.0):
        result = outer(X, factor)
        assert result.pop("none") is None
        assert_nmse(result["y"], X + factor * rms_norm(X, gains(32)) @ values.T, 2e-4)


def test_results_that_are_inputs_constants_or_repeats(matrix):
    w, values = matrix

    @jg.fuse
    def function(w, x):
        y = layer(w, layer(w, x))
        return w, x.ravel(), 2.5, np.arange(3), y, y.ravel(), jg.rms_norm(np.float32([3, -3]))

    same, flat, number, array, y, again, normed = function(w, X)
    assert_array_equal(same.data, w.data)
    assert_array_equal(flat, X.ravel())
    assert (number, number.weak_type, array.tolist()) == (2.5, True, [0, 1, 2])
    assert_nmse(y, in_numpy(values, in_numpy(values, X)), 1e-13)
    assert_array_equal(again, y.ravel())
    assert_allclose(normed, [1, -1], rtol=1e-6)
    assert jg.fuse(lambda: None)() is None


@pytest.mark.parametrize("x64", [False, True])
def test_a_constant_as_the_residual(x64):
    def function(w, x):
        return jg.mul_mat(w, jg.rms_norm(jg.rms_norm(x)), precision="highest")[0] + 2.0

    with jax.enable_x64(x64):
        assert_nmse(jg.fuse(function)(X[:1], X[1]), X[0] @ rms_norm(X[1]) + 2, 2e-12)


def test_x64_mode(matrix):
    w, values = matrix
    with jax.enable_x64():
        for dtype in (np.float32, np.float64):
            y = jg.fuse(lambda w, x: layer(w, layer(w, x)))(w, X.astype(dtype))
            assert y.dtype == dtype
            assert_nmse(y, in_numpy(values, in_numpy(values, X)), 1e-13)


def test_empty_arrays(matrix):
    y, calls = run_fused(lambda w, x: layer(w, layer(w, x)), matrix[0], X[:0])
    assert (y.shape, calls) == ((0, 32), [])
    no_columns = jg.fuse(lambda w, x: jg.rms_norm(x) + jg.mul_mat(w, jg.rms_norm(x[:, :0])))
    assert_nmse(no_columns(normal((32, 0)), X), rms_norm(X), 1e-13)


def test_random_keys_and_a_function_without_operations():
    def noise(keys):
        return jax.nn.relu(jax.random.normal(jax.random.split(keys[None][0, 1])[0], (8,))), keys[:1]

    keys = jax.random.split(jax.random.key(0))
    (y, first), calls = run_fused(noise, keys)
    assert_allclose(y, noise(keys)[0], rtol=1e-6)
    assert first == keys[:1]
    assert calls == []


def test_side_effects_happen(matrix, capsys):
    w, values = matrix

    @jg.fuse
    def function(w, x):
        jax.debug.print("{}", jg.rms_norm(x).size + jnp.zeros((), int))
        return layer(w, x)

    assert_nmse(function(w, X), in_numpy(values, X), 1e-13)
    jax.effects_barrier()
    assert capsys.readouterr().out == "64\n"


def test_mutable_arrays():
    def function(x):
        ref = jax.new_ref(x)
        ref[0] = jg.rms_norm(x[1])
        return jg.rms_norm(ref[...])

    for wrapped in (function, jax.jit(function)):
        assert_nmse(jg.fuse(wrapped)(X), rms_norm([rms_norm(X[1]), X[1]]), 1e-13)


def test_remat_and_eval_shape(matrix):
    w, values = matrix
    for function in (jax.checkpoint(jg.fuse(layer)), jg.fuse(jax.checkpoint(layer))):
        assert_nmse(function(w, X), in_numpy(values, X), 1e-13)
        assert jax.eval_shape(function, w, np.float16(X)) == jax.ShapeDtypeStruct((2, 32), "f2")


def test_gradients_of_plain_jax():
    @jg.fuse
    def function(x, scale, count):
        return (jnp.sin(x) * scale).sum() * count, count + 1

    for wrapped in (function, jax.jit(function), jax.checkpoint(function)):
        slopes, count = jax.grad(wrapped, (0, 1), has_aux=True)(X, 2.0, 3)
        assert_nmse(slopes[0], 6 * np.cos(np.float64(X)), 1e-13)
        assert_nmse(slopes[1], 3 * np.sin(np.float64(X)).sum(), 6e-13)
        assert count == 4
    curvature = jax.vmap(jax.hessian(lambda x: function(x, 2.0, 3)[0]))(X[0])
    assert_nmse(curvature, -6 * np.sin(np.float64(X[0])), 1e-13)


def test_gradients_pass_by_operations_that_they_do_not_reach(matrix):
    w, values = matrix

    def loss(head, w, x):
        y, frozen = jg.fuse(lambda head, w, x: (head * layer(w, x), layer(w, x)))(head, w, x)
        return (y + head * layer(w, frozen)).sum()

    once = in_numpy(values, X)
    assert_nmse(jax.grad(loss)(X, w, X), once + in_numpy(values, once), 1e-13)
    assert "jaxggml_transposed_mul_mat" not in primitives(jax.grad(loss), X, w, X)


@pytest.mark.parametrize("inside", [False, True])
def test_shard_map(inside):
    mesh, w = jax.make_mesh((1,), ("k",)), normal((32, 32))
    specs = PartitionSpec(), PartitionSpec("k"), PartitionSpec()

    def local(w, own, common):
        return layer(w, layer(w, own)), layer(w, layer(w, common))

    def sharded(function, out_specs=specs[1:]):
        return jax.shard_map(function, in_specs=specs, out_specs=out_specs)

    with jax.set_mesh(mesh):
        operands = jax.device_put((w, X, -X), specs)
        function = sharded(jg.fuse(local)) if inside else jg.fuse(sharded(local))
        results = jax.jit(function)(*operands)
        assert not inside or calls_of(function, *operands) == [" ".join([MERGED] * 4)]
        with pytest.raises(ValueError, match="replicat"):
            jax.jit(sharded(jg.fuse(local), PartitionSpec()))(*operands)
    for y, x in zip(results, (X, -X), strict=True):
        assert_nmse(y, in_numpy(np.float64(w), in_numpy(np.float64(w), x)), 1e-13)


def test_errors():
    with pytest.raises(TypeError, match="fuse: needs a function, got 3"):
        jg.fuse(3)
    with pytest.raises(ValueError, match="rms_norm: gain"):
        jg.fuse(jg.rms_norm)(X, X)


def test_a_linear_function_has_a_transpose(matrix):
    w, values = matrix
    shifted = jg.fuse(lambda w, x: 4 * x + jg.mul_mat(w, x, precision="highest"))
    (transposed,) = jax.linear_transpose(lambda x: shifted(w, x), X)(X)
    assert_nmse(transposed, 4 * X + X @ values, 1e-13)
    solved, _ = jax.scipy.sparse.linalg.bicgstab(lambda x: shifted(w, x), X[0], tol=1e-7)
    assert_nmse(solved, np.linalg.solve(4 * np.eye(32) + values, X[0]), 2e-13)


@on_each_platform()
def test_derivatives_within_keep_their_operands_types(backend):
    operands = tuple(normal(shape, 2, jnp.bfloat16) for shape in [(1, 5, 1, 8), (4, 8), (8, 4)])

    def layer(x, down, up):
        return jg.flash_attn(x, x, x) + low_rank(down, up, jg.rms_norm(x))

    def both_modes(*narrow):
        wide = tuple(x.astype(jnp.float32) for x in narrow)
        return jax.jvp(layer, wide, wide)[1], jax.vjp(layer, *wide)[1](wide[0])

    fused, plain = (quick_jit(f)(*operands) for f in (jg.fuse(both_modes), both_modes))
    for actual, expected in zip(jax.tree.leaves(fused), jax.tree.leaves(plain), strict=True):
        assert actual.dtype == np.float32
        assert_nmse(actual, expected, GRADIENT_LIMIT["default"])
