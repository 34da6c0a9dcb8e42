"""One suite serves every backend: a test that takes `backend` runs once on each kernel path."""

import gc
import os
import re

import pytest

# Several test processes may share one card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The command line would otherwise fill the user's cache.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

import jax
from kernel_paths import CPU, CUDA, NATIVE, PLAIN

from jaxggml._core import dispatch
from jaxggml._core import native as _native

jax.config.update("jax_num_cpu_devices", 4)  # For the meshes of the sharding tests.
# Tracing makes so many objects that the default would have the collector run all the time.
gc.set_threshold(50_000)


def pytest_configure(config):
    # NumPy's idle threads spin, on the cores that the other test processes need.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_report_header():
    return f"instruction sets: {', '.join(CPU)}"


# These check what is traced and scheduled, or plain JAX's long programs. Most of their time would
# go into LLVM's optimizations, whose effect on rounding the other tests see.
_UNOPTIMIZED = re.compile(
    r"""tests/(
        cli/ | interop/ | core/(sharding/|test_(array|every_operation|export|plans)) | test_examples
        | models/(engine/test_(requests|scheduling) | test_(generate|load|research|sharding))
        | \w+/test_(flash_attn|gated|gradients|hadamard|moe|mul_mat_id|ragged_dot).*cpu-plain
    )""",
    re.VERBOSE,
)


@pytest.fixture(autouse=True)
def _optimizations(request):
    is_spared = bool(_UNOPTIMIZED.match(request.node.nodeid)) and jax.default_backend() == "cpu"
    jax.config.update("jax_disable_most_optimizations", is_spared)


def _use(name):
    platform, path = name.split("-")
    try:
        device = jax.devices(platform)[0]
    except RuntimeError:
        pytest.skip("there is no CUDA card")
    # Kernels that were not built must not pass as skipped.
    assert _native.paths(platform) != [_native.PLAIN], f"there are no {platform} kernels"
    if path not in _native.paths(platform):
        pytest.skip(f"this processor cannot run the {path} path")
    with _native.forced(platform, path), jax.default_device(device):
        yield name


@pytest.fixture(params=NATIVE + PLAIN)
def backend(request):
    yield from _use(request.param)


@pytest.fixture(params=NATIVE)
def native(request):
    """For cases that aim at the kernels' edges, or that plain JAX would take too long over."""
    yield from _use(request.param)


@pytest.fixture(params=CPU)
def cpu(request):
    """For what an instruction set changes. Tests that choose no path run on the best one too."""
    yield from _use(request.param)


@pytest.fixture(params=CUDA)
def cuda(request):
    """For cases that are only large so as to reach a particular CUDA kernel."""
    yield from _use(request.param)


@pytest.fixture
def eight_bits(cuda, monkeypatch):
    """Sends small products to the 8-bit GEMM too. What is traced so must not outlive it."""
    monkeypatch.setattr(dispatch, "gemm_pays", lambda *_, **__: True)
    jax.clear_caches()
    yield cuda
    jax.clear_caches()
