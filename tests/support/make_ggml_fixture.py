"""Writes tests/data/ggml.npz with ggml's own encoders and decoders.

    python tests/support/make_ggml_fixture.py .peer/lib/libggml-base.so

`python -m benchmarks.peer` builds that library.
"""

import ctypes
import sys
from pathlib import Path

import numpy as np

from jaxggml.testing._blocks import block_sizes, random_blocks

DECODED = {"Q1_0": 41, "Q2_0": 42, "NVFP4": 40}
ENCODED = {"Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8, "IQ4_NL": 20, "MXFP4": 39}


def inputs():
    """Rows of 64 values: ordinary ones at several magnitudes, then ties and other edges."""
    rng = np.random.default_rng(0)
    ordinary = rng.standard_normal((48, 64)) * 10.0 ** rng.integers(-7, 4, (48, 1))
    edges = [
        np.zeros(64),
        np.full(64, -0.0),
        np.full(64, 3.0),
        np.tile([1.0, -1.0], 32),
        np.tile([-1.0, 1.0], 32),
        np.tile(np.r_[127, np.arange(31) - 15.5], 2),
        np.tile(np.r_[-8, np.arange(31) / 2 - 7.5], 2),
        np.tile(np.r_[6, np.arange(31) / 4 - 3.75], 2),
        np.r_[np.nextafter(np.float32(1024), 0), rng.standard_normal(63)],
        np.r_[1e4, 1e-3 * rng.standard_normal(63)],
        rng.uniform(5, 6, 64),
        1e-20 * rng.standard_normal(64),
    ]
    return np.vstack([ordinary, *edges]).astype(np.float32)


def main(library):
    ggml = ctypes.CDLL(library)
    size = ctypes.c_int64
    arrays = {"x": (x := inputs())}
    for name, type_id in ENCODED.items():
        values, block_bytes = block_sizes(name)
        out = np.zeros((len(x), 64 // values * block_bytes), np.uint8)
        ggml.ggml_quantize_chunk(
            type_id, x.ctypes, out.ctypes, size(0), size(len(x)), size(64), None
        )
        arrays[f"{name}.encoded"] = out
    for name in DECODED:
        data = random_blocks(name, (16, 256))
        if name == "NVFP4":
            data.reshape(-1, 36)[:, :4] = np.arange(256).reshape(64, 4)  # Every scale byte.
        out = np.zeros((16, 256), np.float32)
        getattr(ggml, f"dequantize_row_{name.lower()}")(data.ctypes, out.ctypes, size(out.size))
        arrays[f"{name}.blocks"], arrays[f"{name}.values"] = data, out
    np.savez_compressed(Path(__file__).parents[1] / "data" / "ggml.npz", **arrays)


if __name__ == "__main__":
    main(sys.argv[1])
