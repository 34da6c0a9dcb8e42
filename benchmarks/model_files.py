"""Writes a model file with a real model's shapes and types, and random weights."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from benchmarks.model_shapes import MODELS, Model
from jaxggml import QType
from jaxggml._gguf.layout import TensorInfo
from jaxggml._gguf.writer import write_gguf
from jaxggml._quantizer.mixes import MIXES
from jaxggml.testing._blocks import decode, random_blocks

_RUN = 256  # Values, in whole blocks of every format.
# A prime above the number of rows in any matrix, so that tiling repeats no row within one.
_POOL_RUNS = 262147
_WEIGHT_RMS = 0.01
# Embeddings outweigh what the layers add, so tokens stay distinct and choose different experts.
_EMBEDDING_RMS = 4.0
_NARROW_FLOATS = {QType.BF16: jnp.bfloat16, QType.F8_E4M3: jnp.float8_e4m3fn}


class _RandomTensors:
    def __init__(self, model: Model) -> None:
        self.infos = [TensorInfo(name, *own) for name, own in model.tensors().items()]
        self._types = {info.name: QType(info.type_id) for info in self.infos}

    def contents(self) -> Iterator[list[NDArray[Any]]]:
        rng, pools = np.random.default_rng(0), dict[tuple[QType, float], NDArray[Any]]()
        for info in self.infos:
            qtype, name = QType(info.type_id), info.name
            if qtype is QType.F32 and len(info.shape) > 1:
                yield [rng.normal(0, _WEIGHT_RMS, info.shape).astype(np.float32).ravel()]
            elif qtype is QType.F32:
                yield [np.full(info.shape, self._entry(name), np.float32)]
            else:
                rms = _EMBEDDING_RMS if name == "token_embd.weight" else _WEIGHT_RMS
                if (key := (qtype, 1 if qtype is QType.F8_E4M3 else rms)) not in pools:
                    pools[key] = _pool(*key)
                yield _tiled(pools[key], rng.integers(_POOL_RUNS), math.prod(info.shape) // _RUN)

    def _entry(self, name: str) -> float:
        """Of a vector. NVFP4 and FP8 get their size from their scales."""
        match self._types.get(name.replace(".scale", ".weight")):
            case QType.NVFP4:
                return _WEIGHT_RMS / _unscaled_rms(QType.NVFP4)
            case QType.F8_E4M3:
                return _WEIGHT_RMS
        return -0.05 if name.endswith("ssm_a") else _WEIGHT_RMS if "_inp_shexp" in name else 1


def write(model: Model, path: Path) -> None:
    file_type = {"general.file_type": MIXES.get(model.mix, MIXES["BF16"]).file_type}
    write_gguf(path, _RandomTensors(model), model.metadata() | file_type)


def _pool(qtype: QType, rms: float) -> NDArray[np.uint8]:
    if qtype in _NARROW_FLOATS:
        values = rms * np.random.default_rng(0).standard_normal((_POOL_RUNS, _RUN), np.float32)
        return values.astype(_NARROW_FLOATS[qtype]).view(np.uint8)
    return random_blocks(qtype, (_POOL_RUNS, _RUN), gain=rms / _unscaled_rms(qtype))


@functools.cache
def _unscaled_rms(qtype: QType) -> float:
    return float(decode(random_blocks(qtype, (256, _RUN)), qtype.name).std())


def _tiled(pool: NDArray[np.uint8], first: int, runs: int) -> list[NDArray[np.uint8]]:
    whole, rest = divmod(max(runs - len(head := pool[first:][:runs]), 0), len(pool))
    return [piece.ravel() for piece in (head, *[pool] * whole, pool[:rest])]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model_files", description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("path", type=Path, help="the GGUF file to write")
    parser.add_argument("--layers", type=int, metavar="N", help="default: as in the real model")
    arguments = parser.parse_args()
    model = MODELS[arguments.model]
    if arguments.layers is not None:
        if arguments.layers < 1:
            parser.error("--layers must be at least 1")
        model = dataclasses.replace(model, layers=arguments.layers)
    write(model, arguments.path)


if __name__ == "__main__":
    main()
