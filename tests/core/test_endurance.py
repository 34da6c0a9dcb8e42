"""Many threads at once, and many steps in a row."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal, quick_jit, uneven_ids, unit_weights
from fusion import experts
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


@pytest.mark.parametrize("steps", [200, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_overlapping_kernels_agree_with_lone_ones_for_any_lengths_and_routing(cuda, steps):
    """Some positions and pages are out of range, and some of the router's logits are NaN."""
    rng, stacks, router = np.random.default_rng(0), experts(40, 256, 64)[0], normal((40, 256), 1)
    tables = np.where(rng.random((53, 2, 12)) < 0.9, rng.permutation(24).reshape(2, 12), 99)
    biases = np.where(rng.random((59, 40)) < 0.995, 3 * normal((59, 40)), np.nan)
    pools = rng.integers(-20, 800, (1009, 2)), tables, biases, normal((61, 2, 1, 8, 64))
    angles = {"cos": np.cos(normal((1, 32))), "sin": np.sin(normal((1, 32)))}

    def layer(caches, offsets, table, bias, q, k, v):
        q, *caches = jg.rope_store(q, k, v, *caches, offset=offsets, page_table=table, **angles)
        x = jg.flash_attn(q, *caches, page_table=table, q_offset=offsets, is_causal=True)
        x = x.reshape(2, 256)
        weights, ids = jg.route(jg.mul_mat(router, x, bias=bias), 4)
        return jg.moe(x, weights, ids, **stacks), caches

    @jax.jit
    def differences(pools):
        def step(i, carry):
            *given, heads = (pool[i % len(pool)] for pool in pools)
            given += jnp.split(heads, [4, 6], 2)
            (y, first), (z, second) = jg.fuse(layer)(carry[0], *given), layer(carry[1], *given)
            is_finite = jnp.isfinite(y).all()
            return first, second, carry[2] + (is_finite & (y != z).any()), carry[3] + is_finite

        caches = [jnp.zeros((24, 64, 2, 64), jnp.float16)] * 2
        return jax.lax.fori_loop(0, steps, step, (caches, caches, 0, 0))[2:]

    different, finite = differences(pools)
    assert different == 0
    assert steps / 2 < finite < steps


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
