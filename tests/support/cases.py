"""Random operands, each with its float64 values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs
from kernel_paths import CPU, CUDA
from limits import GLU_LIMIT, LIMIT  # noqa: F401
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml._core import native as _native
from jaxggml.testing import assert_nmse, random_weights, reference
from jaxggml.testing._blocks import FLOATS, FORMATS

ALL_TYPES = [*FORMATS, *FLOATS]
ENCODED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4", "F8_E4M3"]
CACHE_TYPES = [*FLOATS, "F8_E4M3", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL"]
GLUS = ["swiglu", "geglu", "geglu_erf", "geglu_quick", "reglu", "swiglu_oai", "swiglu_clamp"]


def on_each_platform(*more):
    """Narrows `backend` to each platform's best path, since all paths share the rules."""
    best = [f"{platform}-{_native.paths(platform)[0]}" for platform in ("cpu", "cuda")]
    return pytest.mark.parametrize("backend", sorted({*best, *more}), indirect=True)


def on_one_cpu_path(*more):
    """Narrows `backend` on CPU alone, for cases that reach no code of an instruction set's own."""
    return on_each_platform(*CUDA, "cuda-plain", *more)


# The same for `native`.
native_on_one_cpu_path = pytest.mark.parametrize("native", [CPU[0], *CUDA], indirect=True)


def thinned(names, cases, kept, *, whole, part):
    """Parametrizes `backend` too: the paths in `whole` run all `cases`, those in `part` the `kept`.

    For a grid that is dense so as to reach each of some paths' kernels, and only slow elsewhere.
    """
    cases = list(cases)
    assert all(case in cases for case in kept)
    rows = [(path, *case) for path in whole for case in cases]
    rows += [(path, *case) for path in part for case in kept]
    return pytest.mark.parametrize(("backend", *names), rows, indirect=["backend"])


def quick_jit(function):
    """For small programs that run once, where LLVM's optimizer would take most of the time."""
    options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}
    return jax.jit(function, compiler_options=options)


def normal(shape, seed=1, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def owned(arrays):
    """Copies on the device, which can be written in place when they are donated.

    On the CPU, `device_put` borrows the memory of a NumPy array that happens to be aligned.
    """
    return jax.tree.map(jnp.array, arrays)


def weights(qtype, shape, seed=0, scale=None):
    """Weights on the default device, and their values without the scale."""
    w = random_weights(qtype, shape, seed=seed)
    values = reference.dequantize(w)
    if scale is not None and qtype not in FLOATS:
        w = jg.QuantizedArray(w.data, qtype, scale)
    return w, values


def unit_weights(qtype, shape, seed=0):
    """Weights whose products have a spread of about 4, so that a GLU bends and clamps them."""
    w = random_weights(qtype, shape, seed=seed, rms=4 / np.sqrt(shape[-1]))
    return w, reference.dequantize(w)


def tall(w, rows):
    """Large weights whose rows are drawn from those of `w`, and which row each one is."""
    chosen = np.random.default_rng(7).integers(0, w.shape[0], rows)
    return w[chosen], chosen


def by_tile(scale, shape):
    return scale.repeat(128, -2).repeat(128, -1)[..., : shape[-2], : shape[-1]]


def primitives(function, *args):
    """The names of the primitives that `function` binds, at any depth."""

    def names(jaxpr):
        yield from (equation.primitive.name for equation in jaxpr.eqns)
        for inner in subjaxprs(jaxpr):
            yield from names(inner)

    return list(names(jax.make_jaxpr(function)(*args).jaxpr))


def random_ids(shape, experts):
    return np.random.default_rng(5).integers(0, experts, shape)


def uneven_ids(shape, experts):
    """A third on one expert, some out of range, and the rest thinning out towards none."""
    rng = np.random.default_rng(6)
    ids, lot = (experts * rng.random(shape) ** 2 * 0.9).astype(int), rng.random(shape)
    return np.select([lot < 0.33, lot < 0.36, lot < 0.39], [experts - 1, -1, experts], ids)


def expert_matrices(count, width, hidden, seed=0, **qtypes):
    """Keywords for `moe`, in the formats given by name, and each one's values."""

    def shape(name):
        stack = () if name.startswith("shared_") else (count,)
        return stack + ((width, hidden) if "down" in name else (hidden, width))

    made = {
        name: unit_weights(qtype, shape(name), own_seed)
        for own_seed, (name, qtype) in enumerate(qtypes.items(), seed)
    }
    return {name: w for name, (w, _) in made.items()}, {name: v for name, (_, v) in made.items()}


def assert_rows(y, expected, limit):
    """One wrong row in a thousand would pass the NMSE of a GLU."""
    y = np.asarray(y, np.float64)
    assert_nmse(y, expected, limit)
    assert_array_equal(y[~expected.any(-1)], 0)
    assert np.mean((y - expected) ** 2, -1).max() < 100 * limit * np.mean(expected**2)
