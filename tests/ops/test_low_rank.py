"""`low_rank`, which the models' adapters run, against NumPy in float64."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal, on_each_platform, quick_jit, thinned, uneven_ids, weights
from derivatives import assert_trees, forward_over_reverse, in_float64, twice_in_reverse
from kernel_paths import CPU, CUDA
from limits import GRADIENT_LIMIT, LIMIT, LIMIT_FOR
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml._ops.low_rank import low_rank
from jaxggml.testing import assert_nmse, reference


class Case(NamedTuple):
    tokens: int
    columns: int
    rank: int
    rows: int
    dtype: str = "bfloat16"
    experts: int = 0
    shares_x: bool = True
    factor_dtype: str = "float32"

    def operands(self):
        stack, used = (self.experts,) * bool(self.experts), (3,) * (not self.shares_x)
        down = (normal((*stack, self.rank, self.columns)) / self.columns**0.5).astype(
            self.factor_dtype
        )
        up = normal((*stack, self.rows, self.rank), 2, self.factor_dtype)
        return down, up, normal((self.tokens, *used, self.columns), 3, self.dtype)

    @property
    def ids(self):
        return uneven_ids((self.tokens, 3), self.experts) if self.experts else None

    def in_numpy(self, dy):
        """The result, and the cotangents for `dy`."""
        down, up, x = (each.astype(np.float64) for each in self.operands())
        ids = self.ids if self.experts else np.zeros((self.tokens, 1), int)
        downs, ups = down.reshape(-1, *down.shape[-2:]), up.reshape(-1, *up.shape[-2:])
        rows = np.broadcast_to(x.reshape(self.tokens, -1, self.columns), (*ids.shape, self.columns))
        slopes = dy.astype(np.float64).reshape(*ids.shape, -1)
        y, dx, d_down, d_up = map(np.zeros_like, (slopes, rows, downs, ups))
        for e in range(len(downs)):
            own = ids == e
            hidden, back = rows[own] @ downs[e].T, slopes[own] @ ups[e]
            y[own], dx[own] = hidden @ ups[e].T, back @ downs[e]
            d_down[e], d_up[e] = back.T @ rows[own], slopes[own].T @ hidden
        dx = dx.sum(1) if self.shares_x else dx
        return y.reshape(dy.shape), (d_down.reshape(down.shape), d_up.reshape(up.shape), dx)


CASES = {
    "one token": Case(1, 4104, 16, 2056),
    "a few tokens": Case(3, 40, 5, 24, "float32", factor_dtype="float16"),
    "a few of a high rank": Case(2, 256, 37, 8, "float16"),
    "a few jobs": Case(6, 72, 16, 264, experts=5),
    "between the kernels": Case(20, 64, 8, 64, experts=9),
    "tiles": Case(300, 2088, 16, 2120),
    "tiles of a low rank": Case(65, 8, 1, 40, "float32"),
    "tiles of two slabs": Case(70, 136, 24, 72, "float16", factor_dtype="bfloat16"),
    "tiles of four slabs": Case(130, 520, 51, 136),
    "many tiles": Case(4500, 64, 8, 32),
    "tiles of experts": Case(200, 264, 16, 72, experts=6),
    "an input for each job": Case(90, 72, 20, 264, experts=3, shares_x=False),
    "too high a rank": Case(70, 64, 65, 64),
    "odd sizes": Case(70, 33, 4, 15, "float32", experts=2),
}


def both_passes(ids, down, up, x, dy):
    y, pull = jax.vjp(lambda *operands: low_rank(*operands, ids), down, up, x)
    return y, pull(dy)


def cotangent(case):
    return normal((case.tokens, *(3,) * bool(case.experts), case.rows), 4, case.dtype)


@thinned(
    ["name"],
    [(name,) for name in CASES],
    [("a few tokens",), ("a few jobs",)],
    whole=CUDA,
    part=CPU[:1],
)
def test_edge_both_passes(backend, name):
    case = CASES[name]
    actual = quick_jit(both_passes)(case.ids, *case.operands(), cotangent(case))
    assert_trees(actual, case.in_numpy(cotangent(case)), LIMIT_FOR["16-bit floats"])


@pytest.mark.parametrize("name", ["tiles", "tiles of experts"])
def test_each_pass_is_one_call_with_the_same_bits_each_time(cuda, name):
    case = CASES[name]
    operands = case.ids, *case.operands(), cotangent(case)
    program = jax.jit(both_passes).lower(*operands)
    assert program.as_text().count("stablehlo.custom_call") == 2
    run = program.compile()
    jax.tree.map(assert_array_equal, run(*operands), run(*operands))


@on_each_platform("cuda-ampere")
@pytest.mark.parametrize(("tokens", "precision"), [(1, "highest"), (3, "highest"), (80, None)])
def test_edge_fused_with_a_norm_and_a_skip_connection(backend, tokens, precision):
    (w, values), x, gain = weights("F32", (64, 64)), normal((tokens, 64)), 1 + normal(64, 5) / 4
    factors = [(normal((r, 64), r) / 8, normal((64, r), r + 1)) for r in (3, 16, 18)]

    def layer(x, w, gain, factors):
        normed = jg.rms_norm(x, gain)
        terms = [low_rank(*pair, normed, precision=precision) for pair in factors]
        return x + 0.5 * (jg.mul_mat(w, normed, precision=precision) + terms[0]), terms[1:]

    y, others = quick_jit(jg.fuse(layer))(x, w, gain, factors)
    normed = reference.rms_norm(x, gain)
    terms = [normed @ down.T @ up.T for down, up in factors]
    assert_nmse(y, x + 0.5 * (normed @ values.T + terms[0]), LIMIT[precision])
    assert_nmse(np.stack(others), np.stack(terms[1:]), LIMIT[precision])


def for_each_example(f):
    return lambda down, x: jax.vmap(jax.grad(f, (0, 1)), (None, 0))(down, jnp.stack([x, x**2]))


def of_a_batch(f):
    return jax.grad(
        lambda down, x: jax.vmap(f, (None, 0))(down, jnp.stack([x, x**2])).sum(), (0, 1)
    )


@on_each_platform()
@pytest.mark.parametrize(
    "transform", [twice_in_reverse, forward_over_reverse, for_each_example, of_a_batch]
)
def test_derivatives_compose(backend, transform):
    operands = normal((4, 8)) / 4, normal((3, 8), 2)

    def loss(term, down, x):
        return jnp.tanh(term(down, jnp.sin(down.T), x)).sum()

    actual = quick_jit(transform(functools.partial(loss, low_rank)))(*operands)
    dense = functools.partial(loss, lambda down, up, x: x @ down.T @ up.T)
    assert_trees(actual, in_float64(transform(dense), *operands), GRADIENT_LIMIT["default"])
