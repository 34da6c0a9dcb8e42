"""Writes tests/data/ggml_errors.npz: the errors of ggml's own quantizers on some weights.

PYTHONPATH=. python tests/support/make_search_fixture.py path/to/libggml-base.so
"""

import sys
from pathlib import Path

import numpy as np

FIXTURE = Path(__file__).parents[1] / "data" / "ggml_errors.npz"
SEARCHED = [
    *("Q1_0", "Q2_0", "TQ1_0", "TQ2_0", "NVFP4", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"),
]
WEIGHTED = [*SEARCHED, "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"]


def weights_and_importance():
    """Heavy tails and uneven columns, as after training. RandomState's streams never change."""
    random = np.random.RandomState(0)
    x = 0.05 * random.standard_t(8, (64, 512)) * random.lognormal(0, 0.2, 512)
    return np.float32(x), np.float32(random.lognormal(0, 1, 512))


def error(x, decoded, importance=1):
    x = np.float64(x)
    return np.sum(importance * (decoded - x) ** 2) / np.sum(importance * x**2)


def main(library):
    from benchmarks.quantizers import Ggml
    from jaxggml import QType

    ggml, (x, importance) = Ggml(library), weights_and_importance()

    def round_trip(name, importance):
        return ggml.dequantize(ggml.quantize(x, QType(name), importance), QType(name))

    plain = {name: error(x, round_trip(name, None)) for name in SEARCHED}
    weighted = {f"{n}.weighted": error(x, round_trip(n, importance), importance) for n in WEIGHTED}
    np.savez(FIXTURE, **plain, **weighted)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
