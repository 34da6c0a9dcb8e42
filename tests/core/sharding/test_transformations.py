"""Split operands under JAX's transformations, under shard_map, and on Auto axes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal, uneven_ids, unit_weights, weights
from fusion import calls_of, experts, lowered
from jax.sharding import AxisType
from limits import LIMIT, MESH_LIMIT
from meshes import cpu_mesh, on_cpu, place, run, spec, spec_of  # noqa: F401

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference

X = normal((4, 64))
OLD_JAX = jax.__version_info__ < (0, 11)


@pytest.fixture(autouse=True)
def exact():
    with jax.default_matmul_precision("highest"):
        yield


def mlp(params, x):
    up, down = params
    return x + jg.mul_mat(down, jnp.tanh(jg.mul_mat(up, jg.rms_norm(x))))


def reference_mlp(values, x):
    return x + np.tanh(reference.rms_norm(x) @ values[0].T) @ values[1].T


def mlp_weights(mesh, axes="ab", stack=(), stack_axes=""):
    up, ups = unit_weights("Q4_0", (*stack, 128, 64))
    down, downs = unit_weights("Q8_0", (*stack, 64, 128), 1)
    up, down = (
        place(mesh, up, f"{stack_axes} {axes} -"),
        place(mesh, down, f"{stack_axes} - {axes}"),
    )
    return (up, down), (ups, downs)


def test_every_kernel_path_on_a_mesh(backend):
    devices = jax.devices(backend.split("-")[0])[:4]
    mesh = jax.make_mesh((len(devices), 1), ("a", "b"), devices=devices)
    params, values = mlp_weights(mesh)
    y, found = run(jg.fuse(mlp), params, place(mesh, X))
    assert set(found) <= {"all-reduce"}
    assert_nmse(y, reference_mlp(values, X), LIMIT["highest"])


@pytest.mark.parametrize("in_context", [True, False])
@pytest.mark.parametrize(
    "transform", [lambda f: f, jg.fuse, jax.checkpoint], ids=["eager", "fuse", "checkpoint"]
)
def test_with_and_without_set_mesh(transform, in_context):
    mesh = cpu_mesh()
    params, values = mlp_weights(mesh, "a")
    x = place(mesh, X, "b")
    with jax.set_mesh(mesh if in_context else None):
        y, found = transform(mlp)(params, x), run(transform(mlp), params, x)[1]
    assert (spec_of(y), found) == ("b -", {"all-reduce": ["f32[2,64]"]})
    assert_nmse(y, reference_mlp(values, X), MESH_LIMIT)


def test_scan_over_stacked_layers():
    with jax.set_mesh(mesh := cpu_mesh()):
        params, values = mlp_weights(mesh, stack=(2,), stack_axes="-")

        def layers(params, x):
            return jax.lax.scan(lambda x, layer: (mlp(layer, x), None), x, params)[0]

        y, found = run(layers, params, X)
    assert found == {"all-reduce": ["f32[4,64]"]}
    first, second = zip(*values, strict=True)
    assert_nmse(y, reference_mlp(second, reference_mlp(first, X)), MESH_LIMIT)


@pytest.mark.parametrize("function", [mlp, jg.fuse(mlp)], ids=["plain", "fused"])
@pytest.mark.parametrize("mapped", ["-", "b"])
def test_vmap(function, mapped):
    with jax.set_mesh(mesh := cpu_mesh()):
        params, values = mlp_weights(mesh, "a")
        y, found = run(jax.vmap(function, (None, 0)), params, place(mesh, X, mapped))
        assert (spec_of(y), list(found)) == (f"{mapped} -", ["all-reduce"])
        assert_nmse(y, reference_mlp(values, X), MESH_LIMIT)

        params, values = mlp_weights(mesh, "a", (2,), mapped)
        y, found = run(jax.vmap(function, (0, None)), params, X)
        assert (spec_of(y), list(found)) == (f"{mapped} - -", ["all-reduce"])
        assert_nmse(y, [reference_mlp(each, X) for each in zip(*values, strict=True)], MESH_LIMIT)


def test_vmap_over_the_tokens_of_split_experts():
    given, values = experts(4, 64, 32, shared=True)
    shares, ids = normal((4, 2), 2), uneven_ids((4, 2), 4)
    with jax.set_mesh(mesh := cpu_mesh()):
        placed = {name: place(mesh, w, "a" * (w.ndim == 3)) for name, w in given.items()}
        tokens = (place(mesh, x, "b") for x in (X, shares, ids))
        function = jax.vmap(lambda w, *tokens: jg.moe(*tokens, **w), (None, 0, 0, 0))
        y, found = run(function, placed, *tokens)
    assert (spec_of(y), list(found)) == ("b -", ["all-reduce"])
    assert_nmse(y, reference.moe(X, shares, ids, **values), MESH_LIMIT)


@pytest.mark.parametrize("manual", ["ab", "a"])
def test_shard_map_over_all_axes_or_some(manual):
    (w, values), x = weights("Q4_0", (8, 64)), X.astype(jnp.bfloat16)

    def local(w, x):
        return jax.lax.psum(jg.mul_mat(w, x, preferred_element_type=jnp.float32), "a")

    rows = "b" if "b" in manual else "-"
    specs = {"in_specs": (spec(f"{rows} a"), spec("- a")), "out_specs": spec(f"- {rows}")}
    with jax.set_mesh(mesh := cpu_mesh()):
        function = jax.shard_map(local, **specs, axis_names=set(manual))
        args = place(mesh, w, "b a"), place(mesh, x, "- a")
        if manual == "a" and OLD_JAX:
            with pytest.warns(UserWarning, match="JAX 0.10 gathers"):
                y, _ = run(function, *args)
        else:
            y, found = run(function, *args)
            assert (spec_of(y), found) == ("- b", {"all-reduce": ["f32[4,4]"]})
    assert_nmse(y, np.float64(x) @ values.T, MESH_LIMIT)


@pytest.mark.parametrize(
    "call", [lambda w: jg.mul_mat(w, X[:, :0]), lambda w: X[:, :0] @ w.T, jg.dequantize]
)
def test_a_block_that_shard_map_cuts_is_an_error(call):
    with jax.set_mesh(mesh := cpu_mesh()):
        w = place(mesh, weights("Q4_K", (8, 256))[0], "- a")
        with pytest.raises(ValueError, match="72 bytes, which cuts a block; K splits only between"):
            jax.shard_map(call, out_specs=spec("a"))(w)


def test_export():
    (w, values), call = weights("Q4_0", (8, 64)), jax.export.DisabledSafetyCheck.custom_call
    function = jax.jit(lambda data, x: jg.mul_mat(jg.QuantizedArray(data, "Q4_0"), x))
    with jax.set_mesh(mesh := cpu_mesh()):
        args = place(mesh, w.data, "- a"), place(mesh, X, "b")
        export = jax.export.export(
            function, platforms=["cpu"], disabled_checks=[call("jaxggml_mul_mat")]
        )
        y, found = run(export(*args).call, *args)
    assert found == {"all-reduce": ["f32[2,8]"]}
    assert_nmse(y, X @ values.T, MESH_LIMIT)


def test_a_mesh_of_one_device_changes_no_call():
    params = tuple(weights("Q4_0", (64, 64), seed)[0] for seed in range(2))
    function = jg.fuse(lambda params, x: jg.mul_mat(params[0], jg.mul_mat(params[1], x)))
    with jax.set_mesh(cpu_mesh((1,), ("a",))):
        text = lowered(function, params, X)
        assert calls_of(function, params, X) == ["mul_mat mul_mat"]
    assert "manual_computation" not in text


@pytest.mark.parametrize("types", [(AxisType.Auto,) * 2, (AxisType.Auto, AxisType.Explicit)])
@pytest.mark.parametrize("function", [mlp, jg.fuse(mlp)], ids=["plain", "fused"])
def test_auto_axes_warn(types, function):
    with jax.set_mesh(mesh := cpu_mesh(axis_types=types)):
        params, values = mlp_weights(mesh, "a")
        with pytest.warns(UserWarning, match="on Auto mesh axes .* gathers any split operand"):
            y = function(params, X)
    assert_nmse(y, reference_mlp(values, X), MESH_LIMIT)


def test_auto_axes_made_explicit_for_one_function():
    with jax.set_mesh(mesh := cpu_mesh(axis_types=(AxisType.Auto,) * 2)):
        params, values = mlp_weights(mesh)
        specs = jax.tree.map(lambda leaf: leaf.sharding.spec, params), spec("")
        y, found = run(jax.sharding.explicit_axes(mlp, in_sharding=specs), params, X)
    assert list(found) == ["all-reduce"]
    assert_nmse(y, reference_mlp(values, X), MESH_LIMIT)
