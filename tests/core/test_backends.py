"""Which kernels are chosen, and what happens when there are none."""

import types

import jax
import numpy as np
import pytest
from cases import normal, weights

import jaxggml as jg
from jaxggml._core import native as _native


@pytest.fixture
def machine(monkeypatch):
    """Pretends to have `cards`, machine code for the architectures `built`, and PTX for `ptx`."""

    def forget():
        _native._obstacle.cache_clear()
        _native.warn_if_slow.cache_clear()

    def pretend(cards, built, ptx=()):
        code = [*map(_native._Code, built), *(_native._Code(number, ptx=True) for number in ptx)]
        monkeypatch.setattr(_native, "_cards", lambda: cards)
        monkeypatch.setattr(_native, "_built_code", lambda: code)
        monkeypatch.setattr(_native, "workspace_bytes", lambda *size: 1024)
        forget()

    yield pretend
    forget()


def lower_for_cuda(tokens):
    traced = jax.jit(lambda w, x: x @ w.T).trace(weights("Q4_0", (8, 32))[0], normal((tokens, 32)))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("cards", "built", "path"),
    [([90], [90], "hopper"), ([86], [80], "ampere"), ([80, 90], [80, 90], "ampere")],
)
def test_covered_cards_get_kernels(machine, cards, built, path):
    machine(cards, built)
    assert f'path = "{path}"' in lower_for_cuda(1)
    assert jg.backend_info()["active"]["cuda"] == path
    assert jg.backend_info()["built"]["cuda"] == [f"sm_{number}" for number in built]


@pytest.mark.parametrize(
    ("card", "built", "ptx", "path", "wgmma", "fp8"),
    [
        (90, [80, 90], [80, 90], "hopper", True, True),
        (90, [80], [80], "ampere", False, False),
        (90, [], [90], "hopper", False, True),
        (89, [80], [80, 89], "ampere", False, False),
        (100, [80, 90], [80, 90], "hopper", False, True),
        (120, [89], [89], "ampere", False, True),
    ],
)
def test_plans_follow_the_code_that_the_card_runs(machine, card, built, ptx, path, wgmma, fp8):
    machine([card], built, ptx)
    assert f'path = "{path}"' in lower_for_cuda(1)
    assert (_native.has_wgmma(path), _native.has_fp8_cores()) == (wgmma, fp8)
    assert jg.backend_info()["built"]["cuda"][len(built) :] == [f"compute_{n}" for n in ptx]


def test_the_driver_loads_the_code_that_was_planned_for(cuda):
    code = _native._code_for(round(10 * float(jax.devices("cuda")[0].compute_capability)))
    assert _native._modules["cuda"].loaded_code() == (code.architecture, str(code) == "sm_90")


@pytest.mark.parametrize(
    ("cards", "built", "ptx", "message"),
    [
        ([89], [], [], "not built for sm_89.*JAXGGML_CUDA=89 pip install"),
        ([86], [90], [90], "not built for sm_86.*JAXGGML_CUDA=86 pip install"),
        ([120], [90], [], "not built for sm_120.*JAXGGML_CUDA=120 pip install"),
        ([75], [80], [80], "need sm_80 or newer, and this card is sm_75"),
    ],
)
def test_other_cards_get_plain_jax_and_one_warning(machine, cards, built, ptx, message):
    machine(cards, built, ptx)
    with pytest.warns(RuntimeWarning, match=message) as warnings:
        assert "custom_call" not in lower_for_cuda(1) + lower_for_cuda(2)
    assert len(warnings) == 1
    assert jg.backend_info()["active"]["cuda"] == "plain"


@pytest.mark.parametrize(
    ("card", "tokens", "sign"),
    [
        *[(card, 1, "tensor_cores = 0") for card in (80, 90)],
        *[(card, 100, "tensor_cores = 1") for card in (80, 90)],
        (90, 4096, "tensor_cores = 1"),
        *[(card, 4096, "jaxggml_dequantize") for card in (80, 120)],
    ],
)
def test_the_batch_size_chooses_the_kernel(machine, card, tokens, sign):
    machine([card], [card])
    assert sign in lower_for_cuda(tokens)


@pytest.mark.parametrize(
    ("card", "tokens", "qtype", "precision", "chosen"),
    [
        *[(card, 2048, "Q4_K", None, card != 100) for card in (80, 89, 90, 100, 120)],
        *[
            (90, 512, "Q4_K", None, False),
            (90, 2048, "F16", None, False),
            (90, 2048, "Q4_K", "highest", False),
        ],
    ],
)
def test_long_prompts_go_to_int8_where_that_wins(machine, card, tokens, qtype, precision, chosen):
    machine([card], [card])
    w = jax.eval_shape(lambda w: w[np.zeros(8192, int)], weights(qtype, (1, 2048))[0])
    multiply = jax.jit(lambda w, x: jg.mul_mat(w, x, precision=precision))
    traced = multiply.trace(w, jax.ShapeDtypeStruct((tokens, 2048), np.float32))
    assert ("eight_bits = 1" in traced.lower(lowering_platforms=("cuda",)).as_text()) == chosen


@pytest.mark.parametrize("gated", [False, True])
def test_a_vocabulary_keeps_bfloat16(machine, gated):
    machine([90], [90])
    w = jax.eval_shape(lambda w: w[np.zeros(49_152, int)], weights("Q6_K", (1, 2048))[0])
    multiply = jax.jit(lambda w, x: jg.mul_mat(w, x, gate=w if gated else None))
    traced = multiply.trace(w, jax.ShapeDtypeStruct((2048, 2048), np.float32))
    assert ("eight_bits = 1" in traced.lower(lowering_platforms=("cuda",)).as_text()) == gated


@pytest.mark.parametrize(
    ("tokens", "experts", "grouped"),
    [(1, 6, False), (2, 100, False), (100, 100, True), (100, 24, True), (250, 600, True)],
)
def test_experts_are_grouped_once_many_tokens_share_them(machine, tokens, experts, grouped):
    machine([90], [90])
    w, ids = weights("Q4_0", (experts, 8, 32))[0], np.zeros((tokens, 4), int)
    traced = jax.jit(jg.mul_mat_id).trace(w, normal((tokens, 32)), ids)
    assert f"tensor_cores = {grouped:d}" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("card", "built", "target"),
    [(86, 80, "mul_mat"), (89, 80, "mul_mat"), (89, 89, "fp8_matmul"), (90, 90, "fp8_matmul")],
)
def test_fp8_needs_code_for_fp8_tensor_cores(machine, card, built, target):
    machine([card], [built])
    traced = jax.jit(lambda w, x: jg.fp8_matmul(w, x)).trace(
        weights("F8_E4M3", (8, 32))[0], normal((9, 32))
    )
    assert f"custom_call @jaxggml_{target}" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_variable_chooses_the_path(monkeypatch):
    monkeypatch.setenv("JAXGGML_CPU_PATH", "Baseline")
    assert jg.backend_info()["active"]["cpu"] == "baseline"
    monkeypatch.setenv("JAXGGML_CPU_PATH", "sse")
    with pytest.raises(ValueError, match=r"JAXGGML_CPU_PATH is 'sse', but only .*baseline, plain"):
        jg.backend_info()


def test_kernels_of_another_version_are_not_registered(monkeypatch):
    stale = types.SimpleNamespace(__file__="old.so", interface="0123")
    monkeypatch.setattr(_native.importlib, "import_module", lambda name: stale)
    with pytest.raises(ImportError, match=r"old\.so was built from another version"):
        _native.load("4567")


def test_kernels_newer_than_jax_are_not_registered(monkeypatch):
    future = types.SimpleNamespace(interface="0123", jaxlib_version=(99, 0, 0))
    monkeypatch.setattr(_native.importlib, "import_module", lambda name: future)
    with pytest.raises(ImportError, match="built against a newer jaxlib"):
        _native.load("0123")
