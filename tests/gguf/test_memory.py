"""Peak resident memory on a 2 GB file, measured in a fresh process."""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest

import jaxggml as jg
from jaxggml.testing._blocks import decode, random_blocks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc"),
]

WIDTH = 4096
# The last tensor is larger than the allowance, so even a brief second copy of it fails the test.
ROWS = [14_337] * 38 + [330_001]
POOL = random_blocks(jg.QType.Q4_K, (64, WIDTH))

MULTIPLY = f"""
tensors = dict(jg.open_gguf(path, mmap=MAPPED))
x = jnp.ones({WIDTH})
for w in tensors.values():
    if isinstance(w, jg.QuantizedArray):
        print(jg.mul_mat(w, x, precision="highest")[-1])
"""


def run(script, path):
    """The numbers that the script prints, and its peak in bytes."""
    # Unlike getrusage's figure, VmHWM does not start from the parent's.
    program = f"""
import sys, jax.numpy as jnp, jaxggml as jg
path = sys.argv[1]
{script}
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program, path], env={**os.environ, "JAX_PLATFORMS": "cpu"}
    )
    *numbers, peak_kib = map(float, output.split())
    print(f"file {path.stat().st_size / 1e9:.2f} GB, peak {peak_kib * 1024 / 1e9:.2f} GB")
    return numbers, peak_kib * 1024


@pytest.fixture(scope="module", params=[0, 32], ids=["aligned", "unaligned"])
def path(request, tmp_path_factory):
    """A file whose weights all start `request.param` bytes past a 64-byte boundary."""
    path = tmp_path_factory.mktemp("large") / "m.gguf"
    for spacer in (np.zeros(8, np.float32), np.zeros(16, np.float32)):
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_tensor_info("spacer", spacer.shape, spacer.dtype, spacer.nbytes)
        for i, rows in enumerate(ROWS):
            shape = (rows, POOL.shape[1])
            q4_k = gguf.GGMLQuantizationType.Q4_K
            writer.add_tensor_info(f"w{i}", shape, POOL.dtype, rows * POOL.shape[1], q4_k)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.write_tensor_data(spacer)
        writer.flush()
        if path.stat().st_size % 64 == request.param:
            break
        writer.close()
    for rows in ROWS:
        writer.write_tensor_data(np.resize(POOL, (rows, POOL.shape[1])))
    writer.close()

    assert {t.data_offset % 64 for t in gguf.GGUFReader(path).tensors[1:]} == {request.param}
    assert path.stat().st_size > 2e9
    yield path
    path.unlink()


@pytest.mark.parametrize("mapped", [False, True])
def test_multiplying_by_every_tensor_holds_the_file_once(path, mapped):
    last_outputs, peak = run(MULTIPLY.replace("MAPPED", str(mapped)), path)
    row_sums = decode(POOL, jg.QType.Q4_K).sum(axis=1, dtype=np.float64)
    expected = [row_sums[(rows - 1) % len(POOL)] for rows in ROWS]
    np.testing.assert_allclose(last_outputs, expected, rtol=1e-3)
    assert peak < path.stat().st_size + 0.6e9


def test_saving_an_open_file_streams(path):
    size = path.stat().st_size
    _, peak = run("jg.save_gguf(path, jg.open_gguf(path))", path)
    assert path.stat().st_size == size
    assert peak < 0.6e9
