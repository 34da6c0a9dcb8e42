"""The operations as JAX primitives: vmap, scan, abstract evaluation and every lowering."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import (
    ALL_TYPES,
    ENCODED,
    native_on_one_cpu_path,
    normal,
    on_one_cpu_path,
    primitives,
    weights,
)
from jax.sharding import PartitionSpec
from limits import LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse
from jaxggml.testing._blocks import decode, random_blocks

BATCH = 3


def fused_operands(stack):
    """A batch of each operand of a fused product, with weights `[*stack, 8, 32]`."""
    return {
        "x": normal((BATCH, 2, 2, 32)),
        "data": random_blocks("Q8_0", (BATCH, *stack, 8, 32)),
        "scale": normal((BATCH, *stack, 8, 1), 2),
        "bias": normal((BATCH, *stack, 8), 3),
        "gate": random_blocks("Q8_0", (BATCH, *stack, 8, 32), 1),
        "ids": np.array([[[0, 1], [1, -1]], [[2, 0], [1, 1]], [[0, 0], [-1, 1]]]),
    }


def fused(op, *routing):
    def product(a):
        w, gate = (
            jg.QuantizedArray(a["data"], "Q8_0", a["scale"]),
            jg.QuantizedArray(a["gate"], "Q8_0"),
        )
        extra = [a[name] for name in routing]
        return op(w, a["x"], *extra, bias=a["bias"], gate=gate, precision="highest")

    return product


MAPPED = [
    ["x"],
    ["bias"],
    ["data"],
    ["data", "gate"],
    ["x", "ids", "data", "scale", "bias", "gate"],
]


@pytest.mark.parametrize("mapped", MAPPED, ids="+".join)
@pytest.mark.parametrize(
    ("product", "stack"),
    [(fused(jg.mul_mat), ()), (fused(jg.mul_mat), (2,)), (fused(jg.mul_mat_id, "ids"), (2,))],
    ids=["mul_mat", "batched", "mul_mat_id"],
)
def test_vmap_equals_a_loop(product, stack, mapped):
    operands = fused_operands(stack)

    def element(i):
        return {name: value[i if name in mapped else 0] for name, value in operands.items()}

    # The batch axis goes second, to show that it need not be first.
    batched = element(0) | {name: np.moveaxis(operands[name], 0, 1) for name in mapped}
    axes = {name: 1 if name in mapped else None for name in operands}
    expected = np.stack([product(element(i)) for i in range(BATCH)])
    assert_nmse(jax.jit(jax.vmap(product, [axes]))(batched), expected, 1e-13)


def test_vmap_over_tokens_is_one_call_on_the_same_weights():
    w, x = weights("Q4_K", (4, 8, 256))[0], normal((5, 6, 256))
    ids = np.zeros((5, 6, 2), np.int32)
    twice = jax.vmap(jax.vmap(lambda x, ids: (jg.mul_mat(w[0], x), jg.mul_mat_id(w, x, ids))))
    names = primitives(twice, x, ids)
    assert names.count("jaxggml_mul_mat") == names.count("jaxggml_mul_mat_id") == 1
    assert not {"scan", "while", "broadcast_in_dim"} & set(names)


@on_one_cpu_path("cpu-plain")
def test_vmap_of_conversions(backend):
    x, ids = normal((4, BATCH, 64)), np.array([[0, 3], [-1, 2], [4, 1]])
    w = jax.vmap(lambda x: jg.quantize(x, "Q8_0", scale=0.5), 1)(x)
    values = decode(w.data, "Q8_0") / 2
    assert_nmse(values, x.swapaxes(0, 1), 1e-4)
    assert_array_equal(jax.vmap(jg.dequantize)(w), values)
    for w_axis, ids_axis in [(0, 0), (0, None), (None, 0)]:
        rows = jax.vmap(jg.get_rows, (w_axis, ids_axis))(
            w if w_axis == 0 else w[0], ids if ids_axis == 0 else ids[0]
        )
        for i, j in itertools.product(range(BATCH), range(2)):
            row = ids[i if ids_axis == 0 else 0, j]
            expected = values[i if w_axis == 0 else 0, row] if 0 <= row < 4 else 0
            assert_array_equal(rows[i, j], expected)


@on_one_cpu_path("cpu-plain")
def test_scan_over_stacked_layers(backend):
    # A layer's 1,088 bytes leave the later ones off every wider alignment.
    scale = np.float32([0.5, 1, 2])
    (layers, values), x = weights("Q8_0", (3, 32, 32), scale=scale), normal(32)

    def layer(x, w):
        assert w.shape == (32, 32)
        return jg.mul_mat(w, x, precision="highest"), None

    y, _ = jax.lax.scan(layer, x, layers)
    assert_nmse(y, values[2] @ values[1] @ values[0] @ x, LIMIT["highest"])


def through_layers(stack, x):
    """The way of docs/transformations.md."""

    def layer(x, index):
        ids = jnp.full((*x.shape[:-1], 1), index)
        return jg.mul_mat_id(stack, x, ids, precision="highest")[..., 0, :], None

    return jax.lax.scan(layer, x, jnp.arange(len(stack)))[0]


@native_on_one_cpu_path
def test_a_scan_over_layer_numbers_copies_no_weights(native):
    (layers, values), x = weights("Q8_0", (3, 32, 32)), normal((2, 32))
    assert_nmse(
        through_layers(layers, x), x @ (values[2] @ values[1] @ values[0]).T, LIMIT["highest"]
    )

    large = jax.eval_shape(lambda: jg.empty_cache((8, 4096, 4096), "Q8_0"))
    program = jax.jit(through_layers).lower(large, normal((2, 4096))).compile()
    assert program.memory_analysis().temp_size_in_bytes < large.nbytes / 8 / 10


def test_shard_map_sees_that_a_partial_sum_varies():
    mesh = jax.make_mesh((1,), ("k",))
    data, x = random_blocks("Q8_0", (4, 64)), normal(64)

    def sharded(finish):
        def local(data, x):
            return finish(
                jg.mul_mat(
                    jg.QuantizedArray(data, "Q8_0"), x, bias=np.zeros(4), precision="highest"
                )
            )

        specs = (PartitionSpec(None, "k"), PartitionSpec("k"))
        with jax.set_mesh(mesh):
            operands = jax.device_put((data, x), specs)
            return jax.jit(jax.shard_map(local, in_specs=specs, out_specs=PartitionSpec()))(
                *operands
            )

    assert_nmse(sharded(lambda y: jax.lax.psum(y, "k")), decode(data, "Q8_0") @ x, LIMIT["highest"])
    with pytest.raises(ValueError, match="replicat"):
        sharded(lambda y: y)


@on_one_cpu_path("cpu-plain")
def test_x64_mode(backend):
    w, values = weights("Q4_0", (2, 8, 64))
    with jax.enable_x64():
        x = normal((20, 64)).astype(np.float64)
        y = jg.mul_mat(w[1], x, bias=np.zeros(8), precision="highest")
        routed = jg.mul_mat_id(w, x, np.ones((20, 1), np.int64), precision="highest")
        assert y.dtype == routed.dtype == np.float64
        assert_nmse(y, x @ values[1].T, LIMIT["highest"])
        assert_nmse(routed[:, 0], y, LIMIT["highest"])
        scores, ids = jg.route(x[:, :2], 2, bias=np.zeros(2))
        block = jg.moe(x, scores, ids, gate=w, up=w, down=np.ones((2, 64, 8)))
        ragged = jg.ragged_dot(x, w.mT, np.int64([0, 20]), "highest")
        assert scores.dtype == block.dtype == ragged.dtype == np.float64
        assert ids.dtype == np.int32
        assert_nmse(ragged, y, LIMIT["highest"])
        assert_nmse(jg.quantize(x, "IQ4_NL").dequantize(), x, 1e-2)


def every_operation(w, x, ids):
    results = [
        jg.mul_mat(w[0], x, gate=w[1], bias=x[0, :8]),
        jg.mul_mat_id(w, x, ids, precision="highest"),
        x[:, :8] @ w[0],
        jg.dequantize(w, jnp.bfloat16),
        jg.get_rows(w, ids, axis=1),
        jg.moe(x, *jg.route(x[:, :2], 2), gate=w, up=w, down=jnp.ones((2, 256, 8))),
        jg.ragged_dot(x, w.mT, ids[0]),
        jg.set_rows(jg.empty_cache((4, 256), "Q5_1"), ids[:, 0], x).data,
        jg.soft_max(x, mask=ids[:, :1] > 0, bias=x[0], max_bias=1.0, sinks=x[0, :1]),
    ]
    qtype = str(getattr(w, "qtype", ""))
    return results + [jg.quantize(x, qtype).data for _ in range(qtype in ENCODED)]


def test_abstract_evaluation():
    w = jax.eval_shape(lambda: weights("Q4_0", (2, 8, 256))[0])
    x, ids = jax.ShapeDtypeStruct((3, 256), jnp.float16), jax.ShapeDtypeStruct((3, 2), jnp.int32)
    assert [f"{y.dtype}{y.shape}" for y in jax.eval_shape(every_operation, w, x, ids)] == [
        "float16(3, 8)",
        "float16(3, 2, 8)",
        "float16(3, 256)",
        "bfloat16(2, 8, 256)",
        "float32(2, 3, 2, 256)",
        "float16(3, 256)",
        "float16(3, 8)",
        "uint8(4, 192)",
        "float16(3, 256)",
        "uint8(3, 144)",
    ]


def assert_plain_on_rocm_and_tpu(function, qtype):
    operands = weights(qtype, (2, 8, 256))[0], normal((3, 256)), np.zeros((3, 2), np.int32)
    traced = jax.jit(function).trace(*operands)
    for platform in ("rocm", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "dot_general" in text
        assert "custom_call" not in text


@pytest.mark.parametrize("qtype", ["Q4_0", "Q6_K", "F8_E4M3", "BF16"])
def test_every_operation_lowers_to_plain_jax_for_rocm_and_tpu(qtype):
    assert_plain_on_rocm_and_tpu(every_operation, qtype)


@pytest.mark.parametrize("qtype", ALL_TYPES)
def test_every_type_lowers_to_plain_jax_for_rocm_and_tpu(qtype):
    def decode_and_encode(w, x, _):
        return jg.mul_mat(w[0], x), jg.quantize(x, qtype) if qtype in ENCODED else None

    assert_plain_on_rocm_and_tpu(decode_and_encode, qtype)


def test_fp8_matmul_lowers_to_plain_jax_for_rocm_and_tpu():
    traced = jax.jit(jg.fp8_matmul).trace(weights("F8_E4M3", (8, 32))[0], normal((3, 32)))
    for platform in ("rocm", "tpu"):
        assert "custom_call" not in traced.lower(lowering_platforms=(platform,)).as_text()


@native_on_one_cpu_path
def test_native_lowerings_call_one_target_per_operation(native):
    operands = weights("Q4_0", (2, 8, 256))[0], normal((3, 256)), np.zeros((3, 2), np.int32)
    text = jax.jit(every_operation).lower(*operands).as_text()
    names = ["mul_mat", "mul_mat_id", "route", "dequantize", "get_rows", "set_rows", "quantize"]
    names += ["soft_max"]
    for name in names + ["moe"] * native.startswith("cuda"):
        assert f"custom_call @jaxggml_{name}(" in text
    assert f'path = "{native.split("-")[1]}"' in text
