"""Each transformation of every public operation, against the plain call."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import on_each_platform, quick_jit
from numpy.testing import assert_allclose
from operation_cases import FUNCTIONS, everything, gradients, operands, with_a_symbolic_batch

import jaxggml as jg


@pytest.fixture(autouse=True)
def exact():
    """At the default precision, rounding would depend on the kernel that a batch size picks."""
    with jax.default_matmul_precision("highest"):
        yield


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, got), wanted in pairs:
        name, spread = jax.tree_util.keystr(path), np.abs(wanted).max(initial=0)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
        assert_allclose(got, wanted, rtol=0, atol=1e-5 * spread, equal_nan=False, err_msg=name)


@functools.cache
def plainly(backend, function=everything):
    return jax.device_get(quick_jit(function)(operands(3)))


def test_the_table_has_every_operation():
    others = {
        "backend_info",
        "explain",
        "export_checks",
        "open_gguf",
        "save_gguf",
        "quantize_tree",
        "quantized",
    }
    functions = {name for name in jg.__all__ if name.islower() and callable(getattr(jg, name))}
    assert functions - others == set(FUNCTIONS) - {"operators", "pages"}


def in_control_flow(operands, flags):
    """Under remat, under cond, under scan."""

    def step(_, flag):
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(everything, operands))
        return None, jax.lax.cond(flag, jax.checkpoint(everything), lambda _: zeros, operands)

    return jax.tree.map(lambda y: y[1], jax.lax.scan(step, None, flags)[1])


@on_each_platform()
def test_scan_cond_and_remat(backend):
    assert_same(quick_jit(in_control_flow)(operands(3), np.array([False, True])), plainly(backend))


@on_each_platform()
def test_eager(backend):
    assert_same(everything(operands(3)), plainly(backend))


@on_each_platform()
@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_over_each_operand(backend, name):
    given = operands(3)[name]
    others = jax.tree.map(lambda x: np.flip(x, 0), jax.device_get(given))

    def with_only(i, operand):
        return FUNCTIONS[name](*given[:i], operand, *given[i + 1 :])

    def mapped(given, others):
        pairs = jax.tree.map(lambda *both: jnp.stack(both), others, given)
        return [jax.vmap(functools.partial(with_only, i))(pair) for i, pair in enumerate(pairs)]

    one = quick_jit(FUNCTIONS[name])
    for i, results in enumerate(jax.device_get(quick_jit(mapped)(given, others))):
        loop = one(*given[:i], others[i], *given[i + 1 :]), one(*given)
        assert_same(results, jax.tree.map(lambda *ys: np.stack(ys), *loop))


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype), tree)


@on_each_platform()
def test_an_empty_batch(backend):
    results, grads = quick_jit(lambda a: (everything(a), gradients(a)))(operands(0))
    wanted = jax.eval_shape(everything, operands(3))
    for got, y in zip(jax.tree.leaves(results), jax.tree.leaves(wanted), strict=True):
        assert (got.shape, got.dtype) == ((0, *y.shape[1:]), y.dtype)
    assert not any(np.any(grad) for grad in jax.device_get(grads).values())


@on_each_platform()
def test_x64_mode(backend):
    def widen(x):
        wide = {"float32": np.float64, "int32": np.int64}
        return x.astype(wide.get(x.dtype.name, x.dtype)) if isinstance(x, np.ndarray) else x

    expected = plainly(backend)
    with jax.enable_x64():
        results = jax.device_get(quick_jit(everything)(jax.tree.map(widen, operands(3))))
    assert results["moe"].dtype == results["flash_attn"].dtype == np.float64
    assert_same(jax.tree.map(lambda y, like: y.astype(like.dtype), results, expected), expected)


def export(function, backend):
    exporter = jax.export.export(
        jax.jit(function), platforms=[backend.split("-")[0]], disabled_checks=jg.export_checks()
    )
    return exporter(with_a_symbolic_batch())


@on_each_platform("cpu-plain")
def test_export_with_a_symbolic_batch(backend):
    assert_same(quick_jit(export(everything, backend).call)(operands(3)), plainly(backend))


@on_each_platform()
def test_export_of_gradients_with_a_symbolic_batch(backend):
    actual = quick_jit(export(gradients, backend).call)(operands(3))
    assert_same(actual, plainly(backend, gradients))


PROGRAM = """
import cases, jax, operation_cases
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
lowered = cases.quick_jit(operation_cases.everything).lower(operation_cases.operands(3))
events.clear()
results = lowered.compile()(operation_cases.operands(3))
print(events.count("/jax/compilation_cache/cache_misses"), jax.device_get(results["moe"]).sum())
"""


def test_another_process_finds_the_program_in_the_persistent_cache(tmp_path):
    settings = {
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    (first_misses, first), (misses, second) = (
        subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | settings).split()
        for _ in range(2)
    )
    assert (int(first_misses) > 0, int(misses), second) == (True, 0, first)
