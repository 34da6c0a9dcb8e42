"""Takes derivatives along fixed random directions, and compares them with those in float64."""

import jax
import numpy as np
from cases import normal, quick_jit
from numpy.testing import assert_array_equal

from jaxggml.testing import assert_nmse


def like(tree, seed):
    return jax.tree.map(lambda x: normal(x.shape, seed).astype(x.dtype), tree)


def in_float64(function, *operands):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64), operands)
        return jax.device_get(quick_jit(function)(*wide))


def assert_trees(actual, wanted, limit):
    for got, value in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        if value.any():
            assert_nmse(got, value, limit)
        else:
            assert_array_equal(got, value)


def pulled_back(function):
    def cotangents(*operands):
        y, pull = jax.vjp(function, *operands)
        return pull(like(y, 12))

    return cotangents


def twice_in_reverse(f):
    return pulled_back(jax.grad(f, (0, 1)))


def forward_over_reverse(f):
    return lambda *operands: jax.jvp(jax.grad(f, (0, 1)), operands, like(operands, 11))[1]
