"""One of the two processes of sharding/test_processes.py. It saves its results as JSON."""

import functools
import json
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxlib import _jax
from meshes import cpu_mesh, run, spec

import jaxggml as jg


def products(mesh, path):
    specs = {"up": "ab -", "down": "- ab", "experts.weight": "ab - -", "x": ""}
    file = jg.open_gguf(path, sharding=lambda name, _: NamedSharding(mesh, spec(specs[name])))

    def function(w):
        y = jg.mul_mat(w["down"], jg.mul_mat(w["up"], w["x"]))
        return jg.mul_mat_id(w["experts.weight"], y, np.array([[3, 0], [1, 2]]))

    with jax.default_matmul_precision("highest"):
        y, found = run(function, dict(file))
    return {"y": np.asarray(y).tolist(), "collectives": found}


def decoder(mesh, path):
    axes = {"tensor_axis": "a", "expert_axis": "b"}
    model, _ = jg.models.load(path, precision="highest", mesh=mesh, **axes)
    return jg.models.generate(model, [[5, 6, 7], [9]], max_tokens=4, key_type="F8_E4M3")


def main(address, rank, folder):
    # Gloo would listen on the address of the host's name, and JAX has no option for another.
    gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = gloo
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh = cpu_mesh()
    results = products(mesh, Path(folder, f"{rank}.gguf"))
    results["tokens"] = decoder(mesh, Path(folder, "model.gguf"))
    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
