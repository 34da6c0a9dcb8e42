"""Random operands, each with its float64 values."""

import jax
import jax.numpy as jnp
import numpy as np
import reference
from jax.extend.core import subjaxprs

import jaxggml as jg

ALL_TYPES = [*reference.FORMATS, *reference.FLOATS]

# The NMSE that each precision promises, for a product and through a GLU.
LIMIT = {None: 2e-4, "highest": 1e-10}
GLU_LIMIT = {None: 1e-3, "highest": 1e-10}


def normal(shape, seed=1, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def weights(qtype, shape, seed=0, scale=None):
    """Weights on the default device, and their values without the scale."""
    if qtype in reference.FLOATS:
        values = normal(shape, seed + 100, reference.FLOATS[qtype])
        return jnp.asarray(values), values.astype(np.float64)
    data = reference.random_blocks(qtype, shape, seed)
    return jg.QuantizedArray(data, qtype, scale), reference.decode(data, qtype).astype(np.float64)


def unit_weights(qtype, shape, seed=0):
    """Weights whose products have a spread of about 4, so that a GLU bends and clamps them."""
    w, values = weights(qtype, shape, seed)
    factor = np.float32(4 / np.sqrt(shape[-1] * np.mean(values**2)))
    if isinstance(w, jg.QuantizedArray):
        return jg.QuantizedArray(w.data, qtype, factor), values * factor
    scaled = (values * factor).astype(w.dtype)
    return jnp.asarray(scaled), scaled.astype(np.float64)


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
