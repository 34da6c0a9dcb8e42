"""`jaxggml.testing`. The rest of the suite checks its references against the kernels."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import ALL_TYPES, normal, uneven_ids
from limits import LIMIT
from numpy.testing import assert_allclose, assert_array_equal

import jaxggml as jg
from jaxggml import testing
from jaxggml.testing import assert_nmse, random_weights, reference


@pytest.mark.parametrize("qtype", ALL_TYPES)
def test_random_weights_have_the_format_and_the_size_asked_for(qtype):
    w = random_weights(qtype.lower(), (2, 3, 256), rms=0.5)
    assert w.shape == (2, 3, 256)
    assert isinstance(w, jg.QuantizedArray) == jg.QType[qtype].is_quantized
    assert np.sqrt(np.mean(reference.dequantize(w) ** 2)) == pytest.approx(0.5, rel=1e-2)
    assert reference.dequantize(random_weights(qtype, (0, 256), rms=1)).shape == (0, 256)


@pytest.mark.parametrize("qtype", ["Q4_K", "F16"])
def test_the_seed_decides_the_values(qtype):
    a, b, c = (reference.dequantize(random_weights(qtype, [256], seed=s)) for s in (1, 1, 2))
    assert_array_equal(a, b)
    assert np.mean(a != c) > 0.9


@pytest.mark.parametrize(
    ("qtype", "shape", "rms", "message"),
    [
        ("Q4_K", (4, 100), None, r"multiple of 256, got \(4, 100\)"),
        ("F32", (), None, r"got \(\)"),
        ("Q4_0", (-1, 32), None, r"got \(-1, 32\)"),
        ("Q4_0", (32,), 0, "rms must be positive"),
        ("Q9", (32,), None, "unknown tensor type 'Q9'"),
    ],
)
def test_random_weights_refuses(qtype, shape, rms, message):
    with pytest.raises(ValueError, match=message):
        random_weights(qtype, shape, rms=rms)


@pytest.mark.parametrize("layout", [(2, 1, 1), (2, 130, 1), (2, 2, 3)])
def test_the_reference_applies_scales_and_views(layout):
    w = jg.QuantizedArray(random_weights("F8_E4M3", (2, 130, 272)).data, "F8_E4M3", normal(layout))
    assert_allclose(w.mT.dequantize(), reference.dequantize(w.mT), rtol=1e-7)


def test_references_take_the_operands_and_keywords_of_the_operations():
    w, gate = (random_weights(qtype, (2, 32, 32), rms=0.5) for qtype in ("Q4_0", "BF16"))
    fused = {"bias": normal((2, 32)), "gate": gate, "gate_bias": normal(32, 2)}
    unit = {"glu": "swiglu_oai", "glu_alpha": 0.5, "glu_limit": 2}
    x, ids = normal((4, 3, 32)), uneven_ids((4, 3, 2), 2)
    shares = np.where((ids < 0) | (ids > 1), np.nan, normal(ids.shape))
    cache = random_weights("Q8_0", (5, 1, 32), rms=1)
    assert np.isnan(shares).any()
    for name, operands, keywords in [
        ("mul_mat", (w, x), fused | unit),
        ("mul_mat_id", (w, x, ids), fused | unit),
        ("moe", (x, shares, ids), {"gate": gate, "up": w, "down": w} | unit),
        ("flash_attn", (x, cache, cache), {"is_causal": True, "q_offset": 1}),
    ]:
        y = getattr(jg, name)(*operands, **keywords, precision="highest")
        assert_nmse(y, getattr(reference, name)(*operands, **keywords), LIMIT["highest"])


def test_references_import_nothing_that_computes():
    allowed = ("jaxggml.testing", "jaxggml._core.array", "jaxggml._core.qtype")
    files = list(Path(testing.__file__).parent.glob("_[a-z]*.py"))
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxggml"):
                assert node.module.startswith(allowed), file


def test_making_bytes_starts_no_backend():
    # The benchmarks do it beside llama.cpp, which needs the card to itself.
    code = "from benchmarks.models import model_files as m; m.random_blocks('Q4_K', [256])"
    environment = os.environ | {"JAX_PLATFORMS": "absent"}
    subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2], check=True
    )


def test_assert_nmse():
    assert_nmse([1, 1.1], [1, 1], 0.0051)
    with pytest.raises(AssertionError, match=r"NMSE 0\.005 is above 0\.0049"):
        assert_nmse([1, 1.1], [1, 1], 0.0049)
    with pytest.raises(AssertionError, match="NMSE nan"):
        assert_nmse([1, np.nan], [1, 1], 1)
    with pytest.raises(AssertionError, match=r"the shape is \(1,\), not \(2,\)"):
        assert_nmse([1], [1, 1], 1)
    for expected in ([0], [np.inf], [np.nan]):
        with pytest.raises(ValueError, match="finite and not all zero"):
            assert_nmse([0], expected, 1)


def test_plain_jax_lasts_for_its_block(native):
    w, x, multiply = random_weights("Q4_0", (8, 64)), normal(64), jax.jit(jg.mul_mat)
    rounded = multiply(w, x)
    with testing.plain_jax():
        assert set(jg.backend_info()["active"].values()) == {"plain"}
        assert "custom_call @jaxggml" not in multiply.lower(w, x).as_text()
        plain = multiply(w, x)
    assert_nmse(plain, reference.mul_mat(w, x), LIMIT[None])
    assert not np.array_equal(plain, rounded)
    assert "custom_call @jaxggml" in multiply.lower(w, x).as_text()
    assert_array_equal(multiply(w, x), rounded)
