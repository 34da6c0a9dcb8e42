"""Each operation beside a reference in plain JAX, as functions of the floats that can move."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from cases import by_tile, normal, weights
from recurrent_cases import conv_operands, delta_operands

import jaxggml as jg


class Case(NamedTuple):
    ours: Any
    expected: Any
    operands: tuple


CASES = {}


def blocks(qtype, shape, seed=0):
    """Gives weights from a scale, and their values from that scale. Products spread by about 1."""
    w, values = weights(qtype, shape, seed)
    unit = float(1 / np.sqrt(shape[-1] * np.mean(values**2)))

    def scaled(scale):
        if scale.shape[-1] > 1:
            scale = by_tile(scale, shape)
        return values * unit * scale

    return lambda scale: jg.QuantizedArray(w.data, qtype, unit * scale), scaled


def factors(*shape):
    return 1 + normal(shape, 2) / 4


def add_products():
    (w, values), (g, gates) = blocks("Q4_K", (2, 24, 256)), blocks("Q8_0", (2, 24, 256), 1)
    x, s, b, f = normal((2, 5, 256)), factors(2, 24, 1), normal((2, 24), 3), normal((2, 24, 256), 4)
    CASES["mul_mat"] = Case(
        lambda x, s, t, b: jg.mul_mat(w(s), x, bias=b, gate=g(t), gate_bias=b[0]),
        lambda x, s, t, b: jax.nn.silu(x @ gates(t).mT + b[0]) * (x @ values(s).mT + b[:, None]),
        (x, s, factors(2, 1, 1), b),
    )
    CASES["float weights"] = Case(jg.mul_mat, lambda f, x: x @ f.T, (f[0], x))
    CASES["operators"] = Case(
        lambda x, s: (w(s) @ x.mT).mT @ w(s), lambda x, s: x @ values(s).mT @ values(s), (x, s)
    )

    e, tiles = blocks("F8_E4M3", (2, 136, 160))
    x, tiled = normal((2, 5, 160)), factors(2, 2, 2)
    CASES["tile scales"] = Case(
        lambda x, s: jg.mul_mat(e(s), x), lambda x, s: x @ tiles(s).mT, (x, tiled)
    )
    # Exact in FP8, so that the reference need not round. Some saturate.
    codes = (200 * x).clip(-440, 440).astype(jnp.float8_e4m3fn).astype(np.float32)
    codes = np.where(abs(codes) > 400, 2 * codes, codes)
    CASES["fp8_matmul"] = Case(
        lambda x, s: jg.fp8_matmul(e(s), x, x_scale=2.0**-8),
        lambda x, s: x.clip(-1.75, 1.75) @ tiles(s).mT,
        (codes / 256, tiled),
    )


IDS = np.int32([[0, 2], [2, 2], [-1, 0], [2, 4], [1, 2]])  # Expert 3 is idle.
CHOSEN = np.float64(IDS[..., None] == np.arange(4))


def routed(values, x, bias=None):
    x = jnp.broadcast_to(x, (*IDS.shape, x.shape[-1]))
    y = jnp.einsum("tje,enk,tjk->tjn", CHOSEN, values, x)
    return y if bias is None else y + CHOSEN @ bias


def add_experts():
    (w, values), (d, downs) = blocks("Q4_0", (4, 64, 32)), blocks("Q5_1", (4, 32, 32), 1)
    x, s, b, f = normal((5, 32)), factors(4, 64, 1), normal((4, 64), 3), normal((4, 64, 32), 4) / 6
    CASES["mul_mat_id"] = Case(
        lambda x, s, b, f: jg.mul_mat_id(w(s), x, IDS, bias=b, gate=f, glu="geglu"),
        lambda x, s, b, f: jax.nn.gelu(routed(f, x[:, None])) * routed(values(s), x[:, None], b),
        (x, s, b, f),
    )
    e, tiles = blocks("F8_E4M3", (4, 136, 160))
    CASES["experts with tile scales"] = Case(
        lambda x, s: jg.mul_mat_id(e(s), x, IDS),
        lambda x, s: routed(tiles(s), x),
        (normal((5, 2, 160)), factors(4, 2, 2)),
    )

    def block(x, weights, s, t, b):
        gate, up = jnp.split(routed(values(s), x[:, None]), 2, -1)
        return (weights[..., None] * routed(downs(t), jax.nn.silu(gate) * up, b)).sum(1)

    CASES["moe"] = Case(
        lambda x, weights, s, t, b: jg.moe(x, weights, IDS, gate_up=w(s), down=d(t), down_bias=b),
        block,
        (x, factors(5, 2), s, factors(4, 1, 1), b[:, :32]),
    )

    def ungated(x, weights, up, shared, weight):
        y = weights[..., None] * routed(up.mT, jnp.maximum(routed(up, x[:, None]), 0) ** 2)
        return y.sum(1) + weight[:, None] * (jnp.maximum(x @ shared.T, 0) ** 2 @ shared)

    CASES["experts without a gate"] = Case(
        lambda x, weights, up, shared, weight: jg.moe(
            *(x, weights, IDS),
            up=up,
            down=up.mT,
            shared_up=shared,
            shared_down=shared.T,
            shared_weight=weight,
            activation="relu2",
        ),
        ungated,
        (x, factors(5, 2), f, f[0, :16], factors(5)),
    )
    sizes = np.int32([1, 0, 3, 0])
    groups = np.float64(np.int32([0, 2, 2, 2, -1])[:, None] == np.arange(4))
    CASES["ragged_dot"] = Case(
        lambda x, s: jg.ragged_dot(jg.ragged_dot(x, w(s).mT, sizes), w(s), sizes),
        lambda x, s: jnp.einsum("te,tk,enk,enj->tj", groups, x, values(s), values(s)),
        (x, s),
    )

    logits, bias = normal((5, 8)), normal(8, 2)
    best = np.argsort(-logits)[:, :3]
    biased = np.argsort(-1 / (1 + np.exp(-logits)) - bias)[:, :3]

    def chosen_scores(x, bias):
        scores = jnp.take_along_axis(jax.nn.sigmoid(x), biased, 1)
        softmax = jax.nn.softmax(jnp.take_along_axis(x, best, 1))
        return softmax, 2 * scores / scores.sum(1, keepdims=True)

    CASES["route"] = Case(
        lambda x, b: (jg.route(x, 3)[0], jg.route(x, 3, scoring="sigmoid", bias=b, scale=2)[0]),
        chosen_scores,
        (logits, bias),
    )


def with_sinks(x, sinks):
    """The softmax and the logsumexp of `x[B, H, T, S]`."""
    x = jnp.concatenate([x, jnp.broadcast_to(sinks[:, None, None], (*x.shape[:3], 1))], -1)
    return jax.nn.softmax(x)[..., :-1], jax.nn.logsumexp(x, -1)


def attend(q, k, v, seen, sinks, bias=0, softcap=None):
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    x = jnp.einsum("bthd,bshd->bhts", q, k) / math.sqrt(q.shape[-1])
    x = softcap * jnp.tanh(x / softcap) if softcap else x
    weights, residual = with_sinks(jnp.where(seen, x + bias, -jnp.inf), sinks)
    return jnp.einsum("bhts,bshd->bthd", weights, v), residual.mT


SLOPES = np.float64([1 / 2, 1 / 4, 1 / 8, 1 / 16])[:, None, None]  # For a max_bias of 4.


def add_attention():
    q, k, v = normal((2, 5, 4, 32)), normal((2, 9, 2, 32), 2), normal((2, 9, 2, 32), 3)
    sinks, offsets, mask = normal(4, 5), np.int32([4, -1]), normal((2, 1, 5, 9), 6) > -1
    behind = offsets[:, None, None, None] + np.arange(5)[:, None] - np.arange(9)
    keywords = {"q_offset": offsets, "is_causal": True, "return_residual": True}
    CASES["flash_attn"] = Case(
        lambda q, k, v, b, s: jg.flash_attn(q, k, v, b, mask, sinks=s, softcap=3, **keywords),
        lambda q, k, v, b, s: attend(q, k, v, mask & (behind >= 0), s, b, softcap=3),
        (q, k, v, normal((4, 1, 9), 4), sinks),
    )
    (keys, key_values), (values, value_values) = blocks("Q8_0", k.shape), blocks("Q4_0", v.shape, 1)
    window = (behind >= 0) & (behind <= 3)
    CASES["quantized cache"] = Case(
        lambda q, s, t: jg.flash_attn(
            q, keys(s), values(t), sinks=sinks, local_window_size=3, max_bias=4, **keywords
        ),
        lambda q, s, t: attend(q, key_values(s), value_values(t), window, sinks, -SLOPES * behind),
        (4 * q, factors(2, 9, 1, 1), factors(2, 9, 2, 1)),
    )
    CASES["soft_max"] = Case(
        lambda x, b, s: jg.soft_max(x, scale=0.5, mask=mask, bias=b, max_bias=4, sinks=s),
        lambda x, b, s: with_sinks(jnp.where(mask, x / 2 + SLOPES * b, -jnp.inf), s)[0],
        (normal((2, 4, 5, 9)), normal((5, 9), 2), sinks),
    )


def normalized(x, gain):
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain


def add_rows():
    (w, values), ids = blocks("Q6_K", (4, 256)), np.int32([2, -1, 0, 2, 4])
    s, table, new = factors(4, 1), normal((4, 32)), normal((5, 32), 2)
    picks = np.float64(ids[:, None] == np.arange(4))
    CASES["dequantize"] = Case(lambda s: jg.dequantize(w(s)), values, (s,))
    CASES["get_rows"] = Case(
        lambda s, table: (jg.get_rows(w(s), ids), jg.get_rows(table, ids)),
        lambda s, table: (picks @ values(s), picks @ table),
        (s, table),
    )
    CASES["set_rows"] = Case(
        lambda table, new: jg.set_rows(table, ids, new),
        lambda table, new: jnp.stack([new[2], table[1], new[3], table[3]]),
        (table, new),
    )
    CASES["rms_norm"] = Case(jg.rms_norm, normalized, (new, factors(32)))

    def stored(q, k, v, cache, angles, gain):
        def turn(x):
            z = (x[..., :16] + 1j * x[..., 16:]) * jnp.exp(1j * angles)[:, None]
            return jnp.concatenate([z.real, z.imag], -1)

        k = turn(normalized(k, gain))
        return turn(q), cache.at[:, 1:4].set(k), cache.at[:, 1:4].set(v)

    q, k, v, cache = (normal((2, n, 2, 32), seed) for seed, n in enumerate([3, 3, 3, 5]))
    CASES["rope_store"] = Case(
        lambda q, k, v, cache, angles, gain: jg.rope_store(
            q,
            k,
            v,
            cache,
            cache,
            cos=jnp.cos(angles),
            sin=jnp.sin(angles),
            offset=1,
            k_norm=gain,
        ),
        stored,
        (q, k, v, cache, normal((3, 16)), factors(32)),
    )


def add_layouts():
    """Three sequences of 4, 0 and 2 tokens, and one of padding. One page is missing."""
    starts, table, offsets = np.int32([0, 4, 4, 6]), np.int32([[3, 0], [1, 1], [9, 2]]), [2, 0, 5]
    rows = np.int32([0, 0, 0, 0, 2, 2, 1])
    behind = np.int32([2, 3, 4, 5, 5, 6, -1])[:, None] - np.arange(8)
    seen = ((behind >= 0) & (table[rows] < 4).repeat(4, 1))[:, None, None]

    def expected(q, pool, bias, sinks):
        k = pool[table[rows] % 4].reshape(7, 8, 1, 32)
        results = attend(q[:, None], k, k[..., :16], seen, sinks, bias.swapaxes(0, 1)[:, :, None])
        return tuple(y[:, 0] for y in results)

    layout = {"query_starts": starts, "page_table": table, "q_offset": np.int32(offsets)}
    CASES["ragged latent pages"] = Case(
        lambda q, pool, bias, sinks: jg.flash_attn(
            q,
            pool,
            None,
            bias,
            value_size=16,
            sinks=sinks,
            is_causal=True,
            return_residual=True,
            **layout,
        ),
        expected,
        (normal((7, 2, 32)), normal((4, 4, 1, 32), 2), normal((2, 7, 8), 3), normal(2, 4)),
    )

    def turned(x, cos, sin):
        z = (x[..., 2:10:2] + 1j * x[..., 3:10:2]) * (cos + 1j * sin)[:, None]
        return x.at[..., 2:10:2].set(z.real).at[..., 3:10:2].set(z.imag)

    x, cos, sin = normal((7, 1, 12)), normal((7, 4), 2), normal((7, 4), 3)
    turn = {"interleaved": True, "start": 2}
    CASES["rope"] = Case(functools.partial(jg.rope, **turn), turned, (x, cos, sin))

    def stored(k, pool):
        cells = (
            pool.reshape(16, 1, 12).at[np.int32([14, 15, 0, 1, 9, 10])].set(turned(k, cos, sin)[:6])
        )
        return cells.reshape(pool.shape)

    def store(k, pool):
        places = {"query_starts": starts, "page_table": table, "offset": np.int32(offsets)}
        return jg.rope_store(k, k, None, pool, None, cos=cos, sin=sin, **turn, **places)[1]

    CASES["writes to pages"] = Case(store, stored, (x, normal((4, 4, 1, 12), 2)))


def in_sequences(scan, state, by_token, starts, slots):
    """`scan(state, *tokens)` gives one sequence's last state and its results."""
    results = []
    for slot, (first, end) in zip(slots, itertools.pairwise(starts), strict=True):
        last, y = scan(state[slot], *(x[first:end] for x in by_token))
        state, results = state.at[slot].set(last), [*results, y]
    return jnp.concatenate(results), state


def add_recurrent():
    starts, slots = [0, 1, 75], [2, 0]

    def convolved(x, weight, state, bias):
        def scan(history, x):
            stream = jnp.concatenate([history, x])
            y = jax.vmap(lambda a, w: jnp.correlate(a, w), (1, 0), 1)(stream, weight)
            return stream[len(x) :], y + bias

        return in_sequences(scan, state, [x], starts, slots)

    CASES["ssm_conv"] = Case(
        lambda x, w, state, b: jg.ssm_conv(x, w, state, bias=b, query_starts=starts, slots=slots),
        convolved,
        (*conv_operands((75,), 3, 8), normal(8)),
    )

    def delta_rule(state, *tokens):
        def step(state, token):
            q, k, v, g, beta = token
            state *= jnp.exp(g)[:, None, None]
            state += k.T * (beta[:, None, None] * (v[:, None] - k @ state))
            return state, (q @ state)[:, 0] / 4

        return jax.lax.scan(step, state, tokens)

    sizes = {"heads": (1, 2), "columns": (16, 8)}
    CASES["gated_delta_net"] = Case(
        jg.gated_delta_net,
        lambda *operands: jax.vmap(delta_rule)(operands[-1], *operands[:-1])[::-1],
        delta_operands((2, 70), 2, **sizes),
    )
    CASES["a ragged delta net"] = Case(
        functools.partial(jg.gated_delta_net, query_starts=starts, slots=slots),
        lambda *operands: in_sequences(delta_rule, operands[-1], operands[:-1], starts, slots),
        delta_operands((75,), 3, **sizes),
    )


add_products()
add_experts()
add_attention()
add_rows()
add_layouts()
add_recurrent()
