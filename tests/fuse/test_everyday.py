"""Everyday JAX under `fuse`: the steps that it becomes, and its values against XLA's."""

import functools

import everyday
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import native_on_one_cpu_path, normal, unit_weights
from flax import nnx
from fusion import calls_of, gains, on_cuda, run_fused
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse

pytestmark = native_on_one_cpu_path
LIMITS = {"float32": 2e-13, "bfloat16": 1e-4}


@pytest.fixture(autouse=True)
def exact():
    with jax.default_matmul_precision("highest"):
        yield


def checked_calls(function, *args, limit=LIMITS["float32"]):
    results, calls = run_fused(function, *args)
    pairs = zip(*map(jax.tree.leaves, (results, jax.jit(function)(*args))), strict=True)
    for y, expected in pairs:
        assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
        assert_nmse(y, np.asarray(expected, np.float64), limit)
    return calls


@pytest.mark.parametrize(("batch", "tokens", "dtype"), [(1, 1, "float32"), (2, 3, "bfloat16")])
def test_edge_llama_layers_are_one_call(native, batch, tokens, dtype):
    operands = everyday.operands(2, batch, tokens, dtype)
    # A key that lies on a rounding boundary of the cache may go either way.
    calls = checked_calls(everyday.decoder, *operands, limit=max(LIMITS[dtype], 1e-8))
    attention = "norm+mul_mat " * 3 + "elementwise " * 3 + "flash_attn mul_mat+residual"
    assert calls == [" ".join([f"{attention} norm+mul_mat+swiglu mul_mat+residual"] * 2)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_four_gemma_layers_are_one_call(native, dtype):
    function, operands = (
        functools.partial(everyday.decoder, gemma=True),
        everyday.operands(4, dtype=dtype),
    )
    (call,) = checked_calls(function, *operands, limit=max(4 * LIMITS[dtype], 1e-8))
    assert (call.count("rms_norm+residual"), call.count("norm+mul_mat+geglu ")) == (8, 4)


def test_layers_in_a_scan_are_one_call_for_each(native):
    layers, x, caches, position = everyday.operands(2)
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *zip(layers, caches, strict=True))

    def function(stacked, x, position):
        return lax.scan(lambda x, own: everyday.layer(own[0], x, own[1], position), x, stacked)

    assert len(checked_calls(function, stacked, x, position, limit=1e-8)) == 1


def test_stacked_weights_and_caches_are_read_where_they_lie(native):
    layers, x, caches, position = everyday.operands(2)
    stacked, keys = jax.tree.map(
        lambda *each: jnp.stack(each), *zip(layers, [k for k, _ in caches], strict=True)
    )

    def function(stacked, keys, x, position):
        for i in range(2):
            k = (x @ stacked["k"][i].T).reshape(1, 1, -1, everyday.HEAD)
            keys = keys.at[i, :, position].set(k[:, 0].astype(keys.dtype))
            x = jg.flash_attn(k, keys[i], keys[i], q_offset=position, is_causal=True).reshape(
                x.shape
            )
        return x, keys

    assert checked_calls(function, stacked, keys, x, position, limit=1e-8) == [
        " ".join(["mul_mat elementwise flash_attn"] * 2)
    ]


def mean_square(x):
    return jnp.mean(x * x, -1, keepdims=True)


NORMS = {
    "rsqrt": lambda x, g: x * lax.rsqrt(mean_square(x) + 0.5) * g,
    "quotient": lambda x, g: g * (x / jnp.sqrt(jnp.square(x).mean(-1)[..., None] + 0.5)),
    "gain first": lambda x, g: g * x / jnp.sqrt(0.5 + mean_square(x)),
    "as in Flax": lambda x, g: x * (lax.rsqrt(mean_square(x) + 0.5) * g.reshape(1, 1, -1)),
    "sum": lambda x, g: x * (1 / jnp.sqrt((x**2).sum(-1, keepdims=True) / x.shape[-1] + 0.5)) * g,
    "power": lambda x, g: x * (jnp.mean(x**2.0, -1, keepdims=True) + 0.5) ** -0.5 * (1 + g),
    "no gain": lambda x, g: x * lax.rsqrt(mean_square(x)),
    "length": lambda x, g: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
}
NOT_NORMS = {
    "epsilon outside": lambda x, g: x / (jnp.sqrt(mean_square(x)) + 0.5),
    "no root": lambda x, g: x / (mean_square(x) + 0.5),
    "of other values": lambda x, g: jnp.tanh(x) * lax.rsqrt(mean_square(x)),
    "other axis": lambda x, g: x * lax.rsqrt(jnp.mean(x * x, -2, keepdims=True)),
    "rows as columns": lambda x, g: x * lax.rsqrt(jnp.mean(x * x, -1))[:, None],
}


@pytest.mark.parametrize("name", [*NORMS, *NOT_NORMS])
def test_spellings_of_a_norm(native, name):
    w, norm = normal((8, 4), 2, "float16"), (NORMS | NOT_NORMS)[name]
    (call,) = checked_calls(
        lambda w, x, g: jg.mul_mat(w, norm(x, g)), w, 3 * normal((1, 4, 4)), gains(4)
    )
    assert call == ("norm+mul_mat" if name in NORMS else "mul_mat")


GLUS = [
    ("swiglu", lambda g, u: jax.nn.silu(g) * u),
    ("swiglu", lambda g, u: u * g * jax.nn.sigmoid(g)),
    ("swiglu", lambda g, u: g / (1 + jnp.exp(-g)) * u),
    ("geglu", lambda g, u: jax.nn.gelu(g) * u),
    (
        "geglu",
        lambda g, u: 0.5 * g * (1 + jnp.tanh(jnp.sqrt(2 / jnp.pi) * (g + 0.044715 * g**3))) * u,
    ),
    ("geglu_erf", lambda g, u: u * jax.nn.gelu(g, approximate=False)),
    ("geglu_quick", lambda g, u: g * jax.nn.sigmoid(1.702 * g) * u),
    ("reglu", lambda g, u: jax.nn.relu(g) * u),
    (None, lambda g, u: jax.nn.sigmoid(g) * u),
    (None, lambda g, u: g * jax.nn.sigmoid(1.01 * g) * u),
    (None, lambda g, u: 2 * jax.nn.silu(g) * u),
    (None, lambda g, u: jax.nn.silu(g) * u * g),
    (None, lambda g, u: jax.nn.silu(g)[:, ::-1] * u),
]


@pytest.mark.parametrize(("kind", "unit"), GLUS)
def test_spellings_of_a_glu_with_biases(native, kind, unit):
    gate, up, down = (unit_weights("Q8_0", (32, 32), i)[0] for i in range(3))

    def function(gate, up, down, x, b, c):
        return unit(x @ gate.T + b, c + x @ up.T) @ down.T

    (call,) = checked_calls(function, gate, up, down, normal((2, 32)), normal(32, 2), normal(32, 3))
    assert call == (
        f"mul_mat+bias+{kind} mul_mat" if kind else "mul_mat+bias " * 2 + "elementwise mul_mat"
    )


def test_a_glu_of_experts_and_a_router_of_floats(native):
    gate, up = (unit_weights("Q8_0", (4, 32, 32), i)[0] for i in range(2))

    def function(gate, up, router, x):
        _, ids = jg.route(jg.rms_norm(x) @ router.T, 2)
        ids = jnp.where(ids == 3, -1, ids)
        return jax.nn.silu(jg.mul_mat_id(gate, x, ids)) * jg.mul_mat_id(up, x, ids)

    calls = checked_calls(function, gate, up, normal((4, 32), 2), normal((2, 32)))
    assert calls == ["norm+mul_mat route elementwise mul_mat_id+swiglu"]


@pytest.mark.parametrize(
    ("columns", "dtype"), [(7, "float32"), (5000, "float32"), (64, "bfloat16")]
)
def test_edge_a_norm_takes_in_a_residual(native, columns, dtype):
    x, y = (jnp.asarray(normal((3, columns), seed), dtype) for seed in range(2))
    calls = checked_calls(lambda x, y: x + 0.5 * jg.rms_norm(y), x, y, limit=LIMITS[dtype])
    assert calls == ["rms_norm+residual"]


def through(function):
    """`function` between two steps that keep the values as they are, NaNs and all."""

    def passed(x):
        rows = x.reshape(-1, 1, x.shape[-1]).astype(jnp.float32)
        return jg.set_rows(jnp.zeros_like(rows), np.int32([0]), rows, axis=1).reshape(x.shape)

    return lambda x, *others: passed(function(passed(x), *others))


EDGES = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 3e9, -3e9, 70000, 1e-3, 88, np.inf, -np.inf, np.nan])
UNARY = "negative abs floor ceil sqrt exp expm1 log log1p tanh sin cos square isfinite isnan"
BINARY = "add subtract multiply divide maximum minimum less less_equal greater greater_equal"
BINARY += " equal not_equal"


def test_edge_each_instruction_agrees_with_xla(native):
    def function(x):
        a, b = x[:, None], x[None]
        i, j = (each.astype(jnp.int32) for each in (a, b))
        on_one = [getattr(jnp, name) for name in UNARY.split()] + [
            lax.rsqrt,
            lax.logistic,
            lax.erf,
            lax.erfc,
        ]
        on_one += [lambda x: x**-3, lambda x: x.astype(bool), lambda x: lax.clamp(-1.0, x, 2.0)]
        on_one += [lambda x: x.astype(jnp.int32)]
        results = [f(a) + jnp.zeros_like(b) for f in on_one]
        results += [getattr(jnp, name)(a, b) for name in BINARY.split()] + [abs(a) ** jnp.tanh(b)]
        results += [
            getattr(jnp, name)(i, j) for name in BINARY.replace("divide", "bitwise_xor").split()
        ]
        results += [jnp.where((a < 1) & ~(b < 0) | (a == b), i, j)]
        return results

    def each(x):
        return [
            through(lambda x, n=n: function(x)[n])(x)
            for n in range(len(jax.eval_shape(function, x)))
        ]

    results, calls = run_fused(each, EDGES)
    assert len(calls) == 1
    for n, (y, expected) in enumerate(zip(results, jax.jit(function)(EDGES), strict=True)):
        assert_allclose(y, np.float32(expected), rtol=4e-6, atol=1e-37, err_msg=str(n))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_each_result_is_rounded_to_its_type(native, dtype):
    x = np.append(100 * normal(50), EDGES)
    y, calls = run_fused(through(lambda x: x.astype(dtype) * 3 + 1), x)
    with np.errstate(over="ignore"):
        assert_array_equal(y, np.float32(x.astype(dtype) * dtype(3) + dtype(1)))
    assert calls == ["set_rows elementwise set_rows"]


UPDATES = {
    "slice": lambda c, x, p: lax.dynamic_update_slice(c, x, (0, p[0], 0)),
    "static slice": lambda c, x, p: lax.dynamic_update_slice(c, x[:1, :, :4], (1, 9, 3)),
    "for each sequence": lambda c, x, p: jax.vmap(
        lambda c, x, p: lax.dynamic_update_slice_in_dim(c, x, p, 0)
    )(c, x, p),
    "at": lambda c, x, p: c.at[:, p[0]].set(x[:, 0]),
    "at a list": lambda c, x, p: c.at[:, p].set(x),
    "at pairs": lambda c, x, p: c.at[jnp.arange(2)[:, None], p[:, None] + jnp.arange(2)].set(x),
    "clipped": lambda c, x, p: c.at[jnp.arange(2), p].set(x[:, 1], mode="clip"),
    "range": lambda c, x, p: c.at[:, 1:3].set(x),
    "where": lambda c, x, p: jnp.where(jnp.arange(6)[:, None] == p[0], x[:, :1], c),
}


@pytest.mark.parametrize("name", UPDATES)
def test_edge_cache_updates(native, name):
    """The old cache is needed afterwards too, and positions may be out of range."""
    function = through(lambda x, cache, p: UPDATES[name](cache, 2 * x, p))
    x, cache = normal((2, 2, 8)), normal((2, 6, 8), 2)
    assert calls_of(jg.fuse(function), x, cache, np.int32([0, 1])) == [
        "set_rows elementwise set_rows"
    ]
    fused, unfused = (
        jax.jit(lambda x, c, p, f=f: (f(x, -c, p), -c)) for f in (jg.fuse(function), function)
    )
    for positions in ([0, 3], [4, 2], [5, 6], [-1, -7], [2**31 - 1, -(2**31)]):
        given = x, cache, np.int32(positions)
        jax.tree.map(assert_array_equal, fused(*given), unfused(*given))


def test_a_donated_cache_is_updated_without_a_copy(native):
    layers, x, _, position = everyday.operands(1)
    cache = jax.ShapeDtypeStruct((1, 1 << 16, everyday.KV_HEADS, everyday.HEAD), np.float16)
    program = jax.jit(jg.fuse(everyday.decoder), donate_argnums=2)
    memory = program.lower(layers, x, [(cache, cache)], position).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= 2 * 2 * cache.size > 4 * memory.temp_size_in_bytes


@pytest.mark.parametrize("columns", [1, 5, 1000])
def test_edge_reductions_along_the_last_axis(native, columns):
    def function(x):
        centred = x - x.mean(-1, keepdims=True) + 1
        return jax.nn.softmax(centred) + jnp.exp(x).sum(-1)[..., None]

    assert len(checked_calls(through(function), normal((2, 3, columns)))) == 1


def test_large_arrays_are_left_to_xla(native):
    x = normal((1024 if on_cuda(native) else 64, 1024))
    assert checked_calls(through(jnp.tanh), x) == ["set_rows", "set_rows"]
    assert checked_calls(through(jnp.tanh), x[:2]) == ["set_rows elementwise set_rows"]


def test_work_that_no_step_needs_waits_for_the_run_to_end(native):
    def function(x):
        y = jg.rms_norm(x)
        return jnp.sort(y), jnp.tanh(jg.soft_max(y))

    assert checked_calls(function, normal((2, 8))) == ["rms_norm soft_max"]


def test_a_flax_block_with_quantized_weights_is_one_call(native):
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.RMSNorm(32, rngs=rngs)
            self.gate, self.up, self.down = (nnx.Linear(32, 32, rngs=rngs) for _ in range(3))

        def __call__(self, x):
            h = self.norm(x)
            return x + self.down(nnx.silu(self.gate(h)) * self.up(h))

    graph, state = nnx.split(jg.quantize_tree(Block(nnx.Rngs(0)), "Q8_0"))
    function = jg.quantized(lambda state, x: nnx.merge(graph, state)(x), strict=True)
    calls = checked_calls(function, state, normal((2, 32)))
    assert calls == ["norm+mul_mat+bias+swiglu mul_mat+bias+residual"]
