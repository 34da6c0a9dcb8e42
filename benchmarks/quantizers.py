"""Compares `quantize` with ggml's quantizers on Granite's weights: error, and processor time."""

from __future__ import annotations

import argparse
import ctypes
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
import numpy as np
import safetensors

import jaxggml as jg
from benchmarks import peer
from jaxggml._ops.quantize import UNWEIGHTED
from jaxggml._quantizer.imatrix import Imatrix, read_imatrix

CHECKPOINT = {
    "repo_id": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "filename": "model.safetensors",
    "revision": "0da7a48b0276d500ce5922fd2b33944091fc6c09",
}
# Of a stack of experts the first is taken, and of the merged gate and up matrices the gate.
TENSORS = {
    "blk.0.attn_q.weight": "model.layers.0.self_attn.q_proj.weight",
    "blk.6.attn_v.weight": "model.layers.6.self_attn.v_proj.weight",
    "blk.12.attn_output.weight": "model.layers.12.self_attn.o_proj.weight",
    "blk.17.ffn_gate_exps.weight": "model.layers.17.block_sparse_moe.input_linear.weight",
    "blk.23.ffn_down_exps.weight": "model.layers.23.block_sparse_moe.output_linear.weight",
}
# The peer predates FP8.
FORMATS = [q for q in jg.QType if q.is_quantized and q is not jg.QType.F8_E4M3]


class Ggml:
    """The quantizers and decoders of libggml-base."""

    class _Traits(ctypes.Structure):
        _fields_ = (
            ("name", ctypes.c_char_p),
            ("sizes", ctypes.c_int64 * 3),
            ("is_quantized", ctypes.c_bool),
            ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
        )

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))
        self._library.ggml_get_type_traits.restype = ctypes.POINTER(self._Traits)
        self._library.ggml_quantize_requires_imatrix.restype = ctypes.c_bool

    def quantize(self, x: np.ndarray, qtype: jg.QType, importance: np.ndarray | None) -> np.ndarray:
        if importance is None and self._library.ggml_quantize_requires_imatrix(qtype):
            importance = np.ones(x.shape[1], np.float32)
        out = np.empty((len(x), qtype.row_bytes(x.shape[1])), np.uint8)
        sizes = map(ctypes.c_int64, (0, *x.shape))
        weights = None if importance is None else importance.ctypes
        self._library.ggml_quantize_chunk(qtype, x.ctypes, out.ctypes, *sizes, weights)
        return out

    def dequantize(self, data: np.ndarray, qtype: jg.QType) -> np.ndarray:
        out = np.empty((len(data), data.shape[1] // qtype.block_bytes * qtype.block_size), "f4")
        decode = self._library.ggml_get_type_traits(qtype).contents.to_float
        decode(data.ctypes.data, out.ctypes.data, out.size)
        return out


class Sample(NamedTuple):
    x: np.ndarray
    importance: np.ndarray | None


def samples(values: int, imatrix: Imatrix | None) -> Iterator[Sample]:
    with safetensors.safe_open(huggingface_hub.hf_hub_download(**CHECKPOINT), "numpy") as file:
        for ours, theirs in TENSORS.items():
            tensor = file.get_tensor(theirs)
            columns = tensor.shape[-1]
            x = tensor.reshape(-1, columns)[: values // columns].astype(np.float32)
            yield Sample(x, imatrix and imatrix.importance(ours, tensor.shape)[0].copy())


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, np.ndarray]:
    """The least processor time of three calls, summed over all threads, and the result."""
    seconds = []
    for _ in range(3):
        start = time.process_time()
        result = jax.block_until_ready(function(*arguments))
        seconds.append(time.process_time() - start)
    return min(seconds), np.asarray(result)


def error(sample: Sample, decoded: np.ndarray) -> float:
    x, weights = sample.x.astype(np.float64), 1 if sample.importance is None else sample.importance
    return float(np.sum(weights * (decoded - x) ** 2) / np.sum(weights * x**2))


def compare(ggml: Ggml, qtype: jg.QType, chosen: list[Sample]) -> list[str]:
    # ggml's quantizer gives NVFP4 no scale per matrix, so ours gets none either.
    scale = 1.0 if qtype is jg.QType.NVFP4 else None
    quantize = jax.jit(
        lambda x, weights: jg.quantize(x, qtype, importance=weights, scale=scale).data
    )
    errors, seconds = [], np.zeros(2)
    for sample in chosen:
        our_time, ours = timed(quantize, *jax.device_put(sample))
        their_time, theirs = timed(ggml.quantize, sample.x, qtype, sample.importance)
        decoded = ggml.dequantize(ours, qtype)
        np.testing.assert_array_equal(decoded, jg.QuantizedArray(ours, qtype).dequantize())
        errors.append([error(sample, decoded), error(sample, ggml.dequantize(theirs, qtype))])
        seconds += our_time, their_time
    our_errors, their_errors = np.transpose(errors)
    nanoseconds = 1e9 * seconds / sum(sample.x.size for sample in chosen)
    return [
        f"{our_errors.mean():.2e}",
        f"{our_errors.mean() / their_errors.mean():.3f}",
        f"{(our_errors / their_errors).max():.3f}",
        *(f"{each:.1f}" for each in nanoseconds),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", type=jg.QType, default=FORMATS)
    parser.add_argument("--library", type=Path, help="libggml-base.so (default: build the peer)")
    parser.add_argument("--imatrix", type=Path, help="weigh by this file of llama-imatrix")
    parser.add_argument("--values", type=int, default=1 << 19, help="taken from each tensor")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    ggml = Ggml(args.library or peer.build("libggml-base.so") / "libggml-base.so")
    chosen = list(samples(args.values, args.imatrix and read_imatrix(args.imatrix)))
    print("| Format | NMSE | Of ggml's | Worst tensor | ns per value | ggml's |")
    print("|---|--:|--:|--:|--:|--:|")
    for qtype in args.formats:
        if not (args.imatrix and qtype in UNWEIGHTED):
            print("|", " | ".join([qtype.name, *compare(ggml, qtype, chosen)]), "|", flush=True)


if __name__ == "__main__":
    main()
