"""The backward pass of `mul_mat_id` at the default precision, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import (
    ALL_TYPES,
    by_tile,
    normal,
    on_each_platform,
    quick_jit,
    thinned,
    uneven_ids,
    weights,
)
from derivatives import assert_trees, forward_over_reverse, in_float64, twice_in_reverse
from kernel_paths import CPU, CUDA
from limits import GRADIENT_LIMIT, LIMIT_FOR
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse


def chosen(ids, experts):
    return np.float64(ids[..., None] == np.arange(experts))


def expected_dx(values, ids, dy):
    dy = dy.astype(np.float64)
    return sum((ids == e)[..., None] * (dy @ matrix) for e, matrix in enumerate(values))


def dx_of(w, ids, dy):
    x = jnp.zeros((*ids.shape, w.shape[2]), dy.dtype)
    return jax.vjp(lambda x: jg.mul_mat_id(w, x, ids), x)[1](dy)[0]


def both_gradients(w, x, ids, dy):
    return jax.vjp(lambda w, x: jg.mul_mat_id(w, x, ids), w, x)[1](dy)


@pytest.mark.parametrize("qtype", ALL_TYPES)
def test_edge_every_format(cuda, qtype):
    (w, values), ids = weights(qtype, (3, 72, 512)), uneven_ids((150, 2), 3)
    dy = normal((150, 2, 72), dtype=jnp.bfloat16)
    actual = jax.jit(dx_of)(w, ids, dy)
    assert_nmse(actual, expected_dx(values, ids, dy), LIMIT_FOR["16-bit floats"])


@pytest.mark.parametrize(
    ("qtype", "columns", "scale"),
    [("Q8_0", 160, (1, 1)), ("Q4_K", 256, (131, 1)), ("F8_E4M3", 261, (2, 3))],
)
def test_edge_scales(cuda, qtype, columns, scale):
    factors = 1 + normal((4, *scale), 3) / 4
    (w, values), ids = weights(qtype, (4, 131, columns), scale=factors), uneven_ids((9, 3), 4)
    values = values * (by_tile(factors, values.shape) if scale[1] > 1 else factors)
    dy = normal((9, 3, 131))
    assert_nmse(
        jax.jit(dx_of)(w, ids, dy), expected_dx(values, ids, dy), LIMIT_FOR["16-bit floats"]
    )


# Tokens, ids of each, experts, N, K, whether a token's experts share its x, and its type.
SHAPES = [
    (400, 3, 5, 16, 264, True, "bfloat16"),
    (400, 3, 5, 200, 16, False, "bfloat16"),
    (70, 2, 300, 3, 5, True, "float32"),
    (5, 1, 2, 129, 130, True, "float16"),
    (3000, 4, 3, 8, 8, False, "float32"),
]


@thinned(["shape"], [(s,) for s in SHAPES], [(SHAPES[0],)], whole=CUDA, part=CPU[:1])
def test_edge_float_weights(backend, shape):
    tokens, used, experts, rows, columns, is_shared, dtype = shape
    w, ids = normal((experts, rows, columns)), uneven_ids((tokens, used), experts)
    x = normal((tokens, 1 if is_shared else used, columns), 2, dtype)
    dy = normal((tokens, used, rows), 3, dtype)
    dw, dx = quick_jit(both_gradients)(w, x, ids, dy)

    each = expected_dx(w, ids, dy)
    assert_nmse(dx, each.sum(1, keepdims=True) if is_shared else each, LIMIT_FOR["16-bit floats"])
    inputs = np.broadcast_to(x, each.shape).astype(np.float64)
    outer = np.stack([dy[ids == e].astype(np.float64).T @ inputs[ids == e] for e in range(experts)])
    assert_nmse(dw, outer, LIMIT_FOR["16-bit floats"])
    assert not np.asarray(dw)[~np.isin(np.arange(experts), ids)].any()


def test_the_host_never_waits_and_the_bits_are_the_same_each_time(cuda):
    operands = normal((5, 16, 64)), normal((900, 64), 2), uneven_ids((900, 4), 5)
    operands += (normal((900, 4, 16), 3),)
    program = jax.jit(both_gradients).lower(*operands)
    assert not any(f"stablehlo.{name}" in program.as_text() for name in ("while", "case", "if"))
    run = program.compile()
    jax.tree.map(assert_array_equal, run(*operands), run(*operands))


def transposed_twice(f):
    def of(w, x):
        pull = jax.vjp(f, w, x)[1]
        return jax.linear_transpose(pull, f(w, x))((w, x))

    return of


def for_each_example(f):
    return lambda w, x: jax.vmap(jax.grad(f, (0, 1)), (None, 0))(w, jnp.stack([x, x**2]))


@on_each_platform()
@pytest.mark.parametrize(
    "transform", [twice_in_reverse, forward_over_reverse, transposed_twice, for_each_example]
)
def test_derivatives_compose(backend, transform):
    ids, operands = np.int32([[2, 0], [-1, 2], [2, 2]]), (normal((3, 8, 8)) / 4, normal((3, 8), 2))

    def dense(w, x):
        return jnp.tanh(jnp.einsum("tje,enk,tk->tjn", chosen(ids, 3), w, x)).sum()

    actual = quick_jit(transform(lambda w, x: jnp.tanh(jg.mul_mat_id(w, x, ids)).sum()))(*operands)
    assert_trees(actual, in_float64(transform(dense), *operands), GRADIENT_LIMIT["default"])
