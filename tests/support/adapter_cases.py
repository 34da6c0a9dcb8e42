"""Random adapters, and the weights that they stand for."""

import json
import re
import zlib

import numpy as np
from safetensors.numpy import save_file


def random_pair(name, shape, rank=3):
    rng, (*stack, rows, columns) = np.random.default_rng(zlib.crc32(name.encode()) + rank), shape
    sizes = (*stack, rank, columns), (*stack, rows, rank)
    return tuple(np.float32(rng.normal(0, 0.2, size)) for size in sizes)


def random_adapters(model, pattern="", rank=3):
    """For the matrices in whose names `pattern` is found."""
    shapes = model.adapter_shapes()
    return {n: random_pair(n, shape, rank) for n, shape in shapes.items() if re.search(pattern, n)}


def product(pair):
    down, up = (np.asarray(x, np.float64) for x in pair)
    return up @ down


def with_sums(tensors, adapters, scale=1):
    """The tensors in float64, each with its adapter's product added."""
    sums = {name: np.asarray(tensor, np.float64) for name, tensor in tensors.items()}
    for name, pair in adapters.items():
        weight = sums[f"{name}.weight"]
        sums[f"{name}.weight"] = weight + scale * product(pair).reshape(weight.shape)
    return sums


def write_peft(folder, pairs, more_tensors=(), **settings):
    """A folder as PEFT saves it, with `(A, B)` for each module. By default the scale is 2."""
    folder.mkdir(exist_ok=True)
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": np.ascontiguousarray(factor)
        for module, pair in pairs.items()
        for letter, factor in zip("AB", pair, strict=False)
    }
    save_file(tensors | dict(more_tensors), folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "peft_version": "0.22.0", "r": 3, "lora_alpha": 6}
    usual |= {"lora_dropout": 0.1, "task_type": "CAUSAL_LM", "use_dora": False, "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(usual | settings))
    return folder
