"""The backward pass of `flash_attn` on float caches, against JAX's own of dense logits."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal, on_each_platform, quick_jit, thinned
from derivatives import (
    assert_trees,
    forward_over_reverse,
    in_float64,
    like,
    pulled_back,
    twice_in_reverse,
)
from gradient_cases import attend
from kernel_paths import CPU, CUDA
from limits import GRADIENT_LIMIT, LIMIT_FOR
from numpy.testing import assert_array_equal

import jaxggml as jg


class Case(NamedTuple):
    keywords: dict
    sequences: int = 1
    tokens: int = 200
    capacity: int = 200
    heads: tuple = (4, 2)
    columns: tuple = (128, 128)
    dtype: str = "bfloat16"
    has_sinks: bool = False

    def operands(self):
        is_ragged = "query_starts" in self.keywords
        rows = (self.tokens,) if is_ragged else (self.sequences, self.tokens)
        cells = self.sequences, self.capacity, self.heads[1]
        q = normal((*rows, self.heads[0], self.columns[0]), 1, self.dtype)
        k, v = (normal((*cells, n), 2 + i, self.dtype) for i, n in enumerate(self.columns))
        return q, k, v, *[2 + normal(self.heads[0], 4)] * self.has_sinks

    def ours(self, q, k, v, sinks=None):
        return jg.flash_attn(q, k, v, sinks=sinks, return_residual=True, **self.keywords)

    def dense(self, q, k, v, sinks=None):
        """With all sequences in one. A very low sink keeps a query that sees nothing finite."""
        sinks = np.full(self.heads[0], -1e4) if sinks is None else sinks
        flat = (x.reshape(1, -1, *x.shape[-2:]) for x in (q, k, v))
        out, logsumexp = attend(*flat, self.seen(), sinks, softcap=self.keywords.get("softcap"))
        return out.reshape(*q.shape[:-1], -1), logsumexp.reshape(q.shape[:-1])

    def seen(self):
        """`[heads or 1, all tokens, all cells]`."""
        given, count = self.keywords, self.sequences
        starts = given.get("query_starts", self.tokens * np.arange(count + 1))
        total = self.tokens if "query_starts" in given else count * self.tokens
        seen = np.zeros((total, count, self.capacity), bool)
        back, ahead = given.get("local_window_size", (np.inf, np.inf))

        def number(name, default, b):
            return np.broadcast_to(given.get(name, default), count)[b]

        for b in range(count):
            live = min(starts[b + 1] - starts[b], number("query_seq_lengths", total, b))
            at = np.arange(self.capacity)
            behind = number("q_offset", 0, b) + np.arange(live)[:, None] - at
            own = (behind <= back) & (-behind <= (0 if given.get("is_causal") else ahead))
            own &= at < number("key_value_seq_lengths", self.capacity, b)
            seen[starts[b] : starts[b] + live, b] = own
        mask = given.get("mask", np.ones((1, 1, 1, 1), bool))
        if "query_starts" not in given:
            mask = np.broadcast_to(mask, (count, mask.shape[1], self.tokens, self.capacity))
            mask = mask.swapaxes(0, 1).reshape(1, -1, total, self.capacity)
        return (seen & mask.reshape(mask.shape[-3:])[:, :, None]).reshape(-1, total, seen[0].size)


CAUSAL = {"is_causal": True}
PACKED = CAUSAL | {
    "query_starts": np.int32([3, 8, 8, 150, 290]),
    "q_offset": np.int32([0, 0, 7, 0]),
}
UNEVEN = {
    "q_offset": np.int32([40, -30, 0]),
    "query_seq_lengths": np.int32([150, 131, 0]),
    "key_value_seq_lengths": np.int32([129, 300, 5]),
}
CASES = {
    "causal": Case(CAUSAL, tokens=520, capacity=520, heads=(2, 1)),
    "all positions": Case({}, tokens=129, capacity=257, heads=(2, 2), columns=(64, 64)),
    "one token": Case(CAUSAL | {"q_offset": 70}, tokens=1, capacity=90, heads=(3, 1)),
    "a window and sinks": Case(
        CAUSAL | {"local_window_size": (37, 0)}, 2, 300, 300, columns=(64, 64), has_sinks=True
    ),
    "a window on both sides": Case({"local_window_size": (150, 9)}, tokens=400, capacity=330),
    "a softcap": Case(CAUSAL | {"softcap": 1.5}, dtype="float16"),
    "wide heads": Case(CAUSAL | {"softcap": 5.0}, heads=(2, 1), columns=(256, 256)),
    "wider keys": Case(CAUSAL, heads=(1, 1), columns=(192, 128)),
    "odd heads": Case(CAUSAL, 2, 33, 35, heads=(6, 2), columns=(13, 70), dtype="float32"),
    "uneven sequences": Case(CAUSAL | UNEVEN, 3, 150, 200, heads=(2, 1), has_sinks=True),
    "packed sequences": Case(PACKED, 4, 300, 150, heads=(2, 1)),
    "packed with a mask": Case(
        PACKED | {"mask": normal((2, 300, 150)) > 0}, 4, 300, 150, (2, 1), (32, 32)
    ),
    "a mask": Case({"mask": normal((2, 1, 140, 150)) > 2}, 2, 140, 150, heads=(2, 1)),
    # With this many tiles of keys, one thread block takes all of a group's heads.
    "many cache heads": Case(CAUSAL, 1, 20, 20, heads=(512, 256), columns=(16, 16)),
}


def gradients(function):
    """The same cotangents serve both types, since bfloat16 holds them."""

    def of(*operands):
        results, pull = jax.vjp(function, *operands)
        rounded = jax.tree.map(lambda y: normal(y.shape, 12, jnp.bfloat16).astype(y.dtype), results)
        return pull(rounded)

    return of


@functools.cache
def expected(name):
    return in_float64(gradients(CASES[name].dense), *CASES[name].operands())


@thinned(
    ["name"],
    [(name,) for name in CASES],
    [("odd heads",), ("packed with a mask",), ("a window and sinks",)],
    whole=CUDA,
    part=CPU[:1],
)
def test_edge_gradients(backend, name):
    operands = CASES[name].operands()
    actual = quick_jit(gradients(CASES[name].ours))(*operands)
    assert [x.dtype for x in actual] == [x.dtype for x in operands]
    assert_trees(actual, expected(name), LIMIT_FOR["16-bit floats"])


def test_the_kernel_runs_once_and_gives_the_same_bits_each_time(cuda):
    case = CASES["causal"]
    program = jax.jit(gradients(case.ours)).lower(*case.operands())
    assert program.as_text().count("custom_call @jaxggml_flash_attn_backward") == 1
    assert "stablehlo.while" not in program.as_text()
    run = program.compile()
    jax.tree.map(assert_array_equal, run(*case.operands()), run(*case.operands()))


def test_what_padding_holds_stays_out_of_the_gradients(cuda):
    case = CASES["uneven sequences"]
    clean = case.operands()
    q, k, v, sinks = (x.copy() for x in clean)
    q[1, 131:] = q[2] = k[0, 129:] = v[0, 129:] = v[1, 101:] = np.nan
    run = jax.jit(gradients(case.ours))
    jax.tree.map(assert_array_equal, run(q, k, v, sinks), run(*clean))


def of_the_keys_alone(f):
    return lambda q, k, v: jax.grad(lambda k: f(q, k, v))(k)


def for_each_example(f):
    return lambda *operands: jax.vmap(jax.grad(f, (0, 1, 2)))(
        *(jnp.stack([x, x[::-1] / 2]) for x in operands)
    )


def of_a_batch_on_one_cache(f):
    def loss(q, k, v):
        return jax.vmap(f, (0, None, None))(jnp.stack([q, -q]), k, v).sum()

    return jax.grad(loss, (0, 1, 2))


def forward(f):
    return lambda *operands: jax.jvp(f, operands, like(operands, 11))


def reverse_over_forward(f):
    return pulled_back(forward(f))


@on_each_platform()
@pytest.mark.parametrize(
    "transform",
    [
        of_the_keys_alone,
        for_each_example,
        of_a_batch_on_one_cache,
        twice_in_reverse,
        forward_over_reverse,
        reverse_over_forward,
    ],
)
def test_derivatives_compose(backend, transform):
    case = Case(CAUSAL, 2, 5, 5, heads=(2, 1), columns=(8, 8), dtype="float32")

    def loss(attention):
        return lambda q, k, v: jnp.tanh(attention(q, k, v, q[0, 0, :, 0])[0]).sum()

    actual = quick_jit(transform(loss(case.ours)))(*case.operands())
    wanted = in_float64(transform(loss(case.dense)), *case.operands())
    assert_trees(actual, wanted, GRADIENT_LIMIT["default"])
