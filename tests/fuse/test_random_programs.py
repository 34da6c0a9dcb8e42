"""Seeded random functions, fused against unfused: steps, arithmetic, layouts and cache updates."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import native_on_one_cpu_path, normal, quick_jit
from jax import lax
from numpy.testing import assert_allclose

import jaxggml as jg

pytestmark = native_on_one_cpu_path
SHAPE = (2, 4, 8)


class Writer:
    """Each method makes a new array from some of the earlier ones. All keep values near 1."""

    def __init__(self, seed, arrays, position):
        self.rng, self.arrays, self.position = np.random.default_rng(seed), list(arrays), position

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def pick(self):
        return self.choose(self.arrays[-3:] if self.rng.random() < 0.7 else self.arrays)

    def like(self, shape):
        """An earlier array, made to broadcast to `shape`."""
        shape = [size if self.rng.random() < 0.8 else 1 for size in shape]
        count = math.prod(shape)
        fitting = [x for x in self.arrays if x.size >= count]
        return self.choose(fitting).ravel()[:count].reshape(shape) if fitting else jnp.ones(shape)

    def constant(self, *shape):
        return np.float32(self.rng.standard_normal(shape))

    def product(self, x):
        w = self.constant(self.choose([4, 8, 12]), x.shape[-1]) / math.sqrt(x.shape[-1])
        return jg.mul_mat(np.float16(w), x, precision="highest")

    def gated(self, x):
        g, u = (jg.mul_mat(self.constant(8, x.shape[-1]) / 3, x, precision="highest") for _ in "gu")
        return jnp.tanh(self.choose([jax.nn.silu, jax.nn.gelu, jnp.sin])(g + self.constant(8)) * u)

    def norm(self, x):
        if self.rng.random() < 0.5:
            return jg.rms_norm(x, eps=0.5)
        return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 0.5) * self.like(x.shape)

    def unary(self, x):
        return self.choose(
            [jnp.tanh, jnp.negative, jnp.abs, jax.nn.silu, lambda x: 0.5 * x, jg.soft_max]
        )(x)

    def binary(self, x):
        combine = self.choose(
            [jnp.add, jnp.add, jnp.subtract, lambda a, b: a * jnp.cos(b), jnp.maximum]
        )
        return combine(*[x, self.like(x.shape)][:: self.choose([1, -1])])

    def select(self, x):
        return jnp.where(self.constant(*x.shape[-1:]) > 0, x, self.like(x.shape))

    def reduce(self, x):
        return x - self.choose([jnp.mean, jnp.max])(x, self.choose([-1, -1, 0]), keepdims=True)

    def slice(self, x):
        axis = self.rng.integers(x.ndim)
        first = self.rng.integers(x.shape[axis])
        return lax.slice_in_dim(x, int(first), None, self.choose([1, 1, 2]), int(axis))

    def concatenate(self, x):
        axis = self.choose([x.ndim - 1, 0])
        other = jnp.broadcast_to(self.like(x.shape), x.shape)
        join = self.choose([jnp.concatenate, jnp.stack]) if x.ndim < 5 else jnp.concatenate
        return (
            join([x, other][:: self.choose([1, -1])], axis + (join is jnp.stack))
            if x.size < 200
            else x
        )

    def reshape(self, x):
        return x.reshape(
            *[1] * self.choose([0, 1]),
            -1,
            self.choose([n for n in range(1, 13) if x.size % n == 0]),
        )

    def transpose(self, x):
        moved = x.transpose(self.rng.permutation(x.ndim).tolist())
        return self.choose([moved, jnp.flip(x, int(self.rng.integers(x.ndim)))])

    def update(self, x):
        rows = jnp.broadcast_to(self.like((1, *x.shape[1:])), (1, *x.shape[1:]))
        if x.ndim > 1 and self.rng.random() < 0.3:
            return jg.set_rows(x, self.position[None], rows, axis=0)
        if self.rng.random() < 0.5:
            return x.at[self.position].set(rows[0])
        return lax.dynamic_update_slice_in_dim(x, rows, self.position, 0)

    def loop(self, x):
        return lax.fori_loop(
            0, 2, lambda _, x: jnp.tanh(jg.rms_norm(x, eps=0.5)) + jg.soft_max(x), x
        )

    def write(self, count):
        moves = (
            "product product gated norm norm unary binary binary binary select reduce slice slice"
        )
        moves += " concatenate concatenate reshape reshape transpose update update loop"
        for _ in range(count):
            self.arrays.append(getattr(self, self.choose(moves.split()))(self.pick()))
        return [jg.rms_norm(x, eps=0.5) for x in self.arrays[-4:]] + [self.choose(self.arrays)]


def check(seed):
    def function(arrays, position):
        return Writer(seed, [arrays[0], jg.rms_norm(arrays[1])], position).write(24)

    given = [normal(SHAPE, seed + i) for i in range(2)], np.int32(seed % 3)
    for y, expected in zip(
        quick_jit(jg.fuse(function))(*given), quick_jit(function)(*given), strict=True
    ):
        assert_allclose(y, expected, rtol=3e-5, atol=3e-5)


@pytest.mark.parametrize("seed", range(30))
def test_properties_of_random_functions(native, seed):
    check(seed)
