"""Many threads at once, and many steps in a row."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import normal, quick_jit, uneven_ids, unit_weights
from tiny_llama import random_granite, write_model

import jaxggml as jg


def test_eight_threads_get_what_one_does():
    (w, _), (experts, _) = unit_weights("Q4_K", (512, 512)), unit_weights("Q8_0", (6, 512, 512))
    (cache, _), ids = unit_weights("Q8_0", (1, 700, 2, 64)), uneven_ids((9, 2), 6)

    @quick_jit
    @jg.fuse
    def layer(w, experts, cache, x):
        q = jg.mul_mat(w, jg.rms_norm(x)).reshape(1, 9, 8, 64)
        return jg.mul_mat_id(experts, jg.flash_attn(q, cache, cache).reshape(9, 512), ids)

    def call(seed):
        return np.asarray(layer(w, experts, cache, normal((9, 512), seed)))

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(call, range(128)))
    np.testing.assert_array_equal(together, list(map(call, range(128))))


def bytes_in_use():
    """On the host, and on the default device if that counts its own."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    device = (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0)
    return np.array([pages * os.sysconf("SC_PAGE_SIZE"), device])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size from /proc")
def test_memory_stays_flat_over_10000_decoding_steps(tmp_path):
    write_model(tmp_path / "model.gguf", *random_granite(), ["Q8_0"])
    model, _ = jg.models.load(tmp_path / "model.gguf")

    def decode(replies):
        for seed in range(replies):
            (reply,) = jg.models.generate(model, [[1]], max_tokens=100, temperature=1.0, seed=seed)
            assert len(reply) == 100
        return bytes_in_use()

    before = decode(10)
    assert (decode(100) - before < 4 << 20).all()  # A leak of 420 bytes a step would show.
