"""Exported programs: their checks, their serialization and the batches that they take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import ENCODED, normal, on_each_platform, quick_jit, random_ids, unit_weights, weights
from limits import ATTENTION_LIMIT, GLU_LIMIT, LIMIT

import jaxggml as jg
from jaxggml._core import symbolic
from jaxggml.testing import assert_nmse, reference

(BATCH,) = jax.export.symbolic_shape("batch")


def batch_of(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct((BATCH, *shape), dtype)


def export(function, backend, **keywords):
    keywords.setdefault("disabled_checks", jg.export_checks())
    return jax.export.export(jax.jit(function), platforms=[backend.split("-")[0]], **keywords)


@on_each_platform("cuda-ampere")
def test_one_program_takes_any_batch_at_the_default_precision(backend):
    (up, ups), (gate, gates) = unit_weights("Q4_K", (4, 256, 256)), unit_weights("Q8_0", (256, 256))

    def products(up, gate, x, ids):
        block = jg.moe(x, ids * 0.0 + 1, ids, gate=up, up=up, down=up)
        return jg.mul_mat(up[0], x, gate=gate), jg.mul_mat_id(up, x, ids), block

    exported = export(products, backend)(up, gate, batch_of(256), batch_of(2, dtype=np.int32))
    for batch in (1, 300):
        x, ids = normal((batch, 256)), np.int32(random_ids((batch, 2), 4))
        gated, routed, block = exported.call(up, gate, x, ids)
        sums = reference.mul_mat_id(ups, x[:, None], ids)
        outputs = reference.mul_mat_id(ups, reference.glu("swiglu", sums, sums), ids)
        assert_nmse(gated, reference.glu("swiglu", x @ gates.T, x @ ups[0].T), GLU_LIMIT[None])
        assert_nmse(routed, sums, LIMIT[None])
        assert_nmse(block, outputs.sum(1), GLU_LIMIT[None])


@on_each_platform("cuda-ampere")
def test_a_prompt_with_a_symbolic_batch(backend):
    def attend(q):
        return jg.flash_attn(q, q, q, is_causal=True)

    q = normal((3, 100, 2, 64))
    assert_nmse(
        export(attend, backend)(batch_of(100, 2, 64)).call(q), attend(q), ATTENTION_LIMIT[None]
    )


@on_each_platform()
def test_a_serialized_program_keeps_its_quantized_arguments(backend):
    pytest.importorskip("flatbuffers")
    (w, values), x = unit_weights("Q6_K", (8, 256)), normal((5, 256))
    blob = export(lambda w, x: x @ w, backend)(w.T, batch_of(256)).serialize()
    assert_nmse(jax.export.deserialize(blob).call(w.T, x), x @ values.T, LIMIT[None])


@on_each_platform()
def test_a_serialized_program_keeps_its_kernels_of_several_heads(backend):
    pytest.importorskip("flatbuffers")
    (w, values), x = unit_weights("Q6_K", (8, 256)), normal((5, 256))
    kernel = jg.QuantizedKernel(w, (256,), (2, 4))
    project = jg.quantized(lambda kernel, x: jnp.tensordot(x, kernel, 1), strict=True)
    blob = export(project, backend)(kernel, batch_of(256)).serialize()
    y = jax.export.deserialize(blob).call(kernel, x)
    assert_nmse(y, (x @ values.T).reshape(5, 2, 4), LIMIT[None])


@on_each_platform()
def test_only_plain_jax_needs_no_disabled_checks(backend):
    exporter = export(jg.rms_norm, backend, disabled_checks=[])
    with pytest.raises(ValueError, match="jaxggml_rms_norm"):
        exporter(batch_of(32))
    with jg.testing.plain_jax():
        assert "custom_call @jaxggml" not in exporter(batch_of(32)).mlir_module()


@pytest.mark.parametrize("qtype", ["Q6_K", "IQ2_XS", "Q5_1", "IQ4_NL", "MXFP4", "BF16"])
def test_plain_jax_converts_a_symbolic_batch(qtype):
    def convert(w, ids):
        rows = jg.get_rows(w, ids)
        return jg.set_rows(w, ids[::-1], rows) if qtype in (*ENCODED, "BF16") else rows

    (w, values), ids = weights(qtype, (3, 256)), np.int32([2, 1, 0])
    with jg.testing.plain_jax():
        exported = jax.export.export(jax.jit(convert))(w, batch_of(dtype=np.int32))
    assert_nmse(reference.dequantize(quick_jit(exported.call)(w, ids)), values[::-1], 1e-3)


@on_each_platform()
def test_vmap_over_a_symbolic_batch(backend):
    q, cache = normal((3, 2, 2, 32)), normal((5, 1, 32), 2)
    attend = jax.vmap(lambda q: jnp.stack([jg.flash_attn(q, q, q), jg.flash_attn(q, cache, cache)]))
    assert_nmse(
        export(attend, backend)(batch_of(2, 2, 32)).call(q), attend(q), ATTENTION_LIMIT[None]
    )


def test_attention_refuses_other_symbolic_axes():
    with pytest.raises(ValueError, match="only B can be symbolic"):
        jax.eval_shape(lambda q: jg.flash_attn(q, q, q), batch_of(2, 32))


def test_symbolic_scratch_covers_the_batch_and_stops_growing():
    def scratch(x):
        return jnp.int32(symbolic.scratch_bytes(1 << 25, x.shape[0], most=1 << 28))

    exported = jax.export.export(jax.jit(scratch))(batch_of())
    assert [exported.call(normal(n)) >> 25 for n in (1, 9, 1000)] == [1, 9, 10]
