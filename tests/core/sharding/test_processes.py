"""Two `jax.distributed` processes on loopback, with two CPU devices each."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
from cases import normal, weights
from limits import MESH_LIMIT
from tiny_llama import byte_level_vocabulary, random_granite, reference_greedy, write_model

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference

WORKER = Path(__file__).parents[2] / "support" / "distributed_worker.py"


def save_own_half(path, tensors, split_axes, rank):
    """What belongs to the other process is NaN, so a process that used it would spoil the sums."""
    spoiled = dict(tensors)
    for name, axis in split_axes.items():
        data = np.array(tensors[name].data)
        np.split(data, 2, axis)[1 - rank][...] = 0xFF
        spoiled[name] = jg.QuantizedArray(data, tensors[name].qtype, tensors[name].scale)
    jg.save_gguf(path, spoiled)


def run_workers(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # A proxy would come between the processes.
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-W", "error", WORKER, address]
    workers = [subprocess.Popen([*command, str(rank), folder], env=env) for rank in range(2)]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_two_processes(tmp_path):
    tensors = {
        "up": weights("Q4_0", (128, 64))[0],
        "down": weights("Q8_0", (32, 128))[0],
        "experts.weight": weights("Q5_1", (4, 8, 32), scale=np.float32([1, 2, 3, 4]))[0],
        "x": normal((2, 64)),
    }
    for rank in range(2):
        axes = {"up": 0, "down": 1, "experts.weight": 0}
        save_own_half(tmp_path / f"{rank}.gguf", tensors, axes, rank)
    y = reference.mul_mat(tensors["down"], reference.mul_mat(tensors["up"], tensors["x"]))
    y = reference.mul_mat_id(tensors["experts.weight"], y, np.array([[3, 0], [1, 2]]))

    model, metadata = random_granite(vocabulary=byte_level_vocabulary(["h i", "h o"]))
    model["blk.0.attn_k.k_scale"] = np.float32([0.02])
    parts = [model.pop(f"blk.1.attn_{letter}.weight") for letter in "qkv"]
    model["blk.1.attn_qkv.weight"] = np.concatenate(parts)
    stored = write_model(tmp_path / "model.gguf", model, metadata, ["F16"])
    options = {"cache_types": ("F8_E4M3", None)}
    tokens = [reference_greedy(stored, metadata, row, 4, **options) for row in ([5, 6, 7], [9])]

    for results in run_workers(tmp_path):
        assert results["collectives"] == {"all-reduce": ["f32[2,32]", "f32[2,2,8]"]}
        assert_nmse(np.array(results["y"]), y, MESH_LIMIT)
        assert results["tokens"] == tokens
