"""The value tables of the IQ formats, from the `gguf` package.

The build runs this file as a script to write the same tables into a C++ header, so it imports
nothing from jaxggml or JAX.
"""

from __future__ import annotations

import functools
import sys
from pathlib import Path

import gguf.quants
import numpy as np
from numpy.typing import NDArray

IQ4_VALUES = np.array(gguf.quants.IQ4_NL.kvalues, np.int8)
# E2M1 holds halves, so its values are doubled here and its scales are halved.
FP4_VALUES = np.array(gguf.quants.MXFP4.kvalues, np.int8)


@functools.cache
def grid(name: str) -> NDArray[np.int8]:
    """The `[entries, 4 or 8]` codebook of the IQ format `name`."""
    source = getattr(gguf.quants, name)
    source.init_grid()
    return np.asarray(source.grid, np.int8).reshape(source.grid_shape)


def _header() -> str:
    tables = {
        name: grid(name) for name in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
    }
    lines = ["// Written by jaxggml/_formats/codebooks.py: int8 values, packed four to a word."]
    for name, table in {**tables, "IQ4": IQ4_VALUES, "FP4": FP4_VALUES}.items():
        words = ",".join(f"{word:#x}u" for word in table.view("<u4").ravel())
        lines.append(f"#define JAXGGML_{name}_WORDS {words}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(_header())
