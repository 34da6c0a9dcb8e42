"""Steps whose work CUDA does in the kernels of the launch before them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import normal, random_ids, uneven_ids, unit_weights
from fusion import experts, gains
from limits import GLU_LIMIT, LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml._core.plan.steps import Sharing
from jaxggml._fuse import continuations
from jaxggml.testing import assert_nmse, reference


@pytest.fixture
def continued(monkeypatch):
    """Collects the names of the steps that are marked so."""
    names, mark = [], continuations.mark

    def spy(*arguments):
        program = mark(*arguments)
        marked = (n for n in program.nodes if getattr(n, "sharing", None) is Sharing.CONTINUES)
        names.extend(node.call.name for node in marked)
        return program

    monkeypatch.setattr(continuations, "mark", spy)
    return names


def projections(columns, heads=(5, 3)):
    counts = dict(zip("qkv", (*heads, heads[1]), strict=True))
    made = {name: unit_weights("Q5_0", (n * columns, 288), ord(name)) for name, n in counts.items()}
    return [{name: pair[i] for name, pair in made.items()} for i in range(2)]


def project_and_store(w, x, caches, columns, **keywords):
    q, k, v = (
        jg.mul_mat(w[name], x, bias=normal(w[name].shape[0], 3)).reshape(*x.shape[:-1], -1, columns)
        for name in "qkv"
    )
    return jg.rope_store(q, k, v, *caches, **keywords), k


def expected_heads(values, x, columns, turning, norms):
    heads = {
        n: (x @ own.T + normal(len(own), 3)).reshape(*x.shape[:-1], -1, columns)
        for n, own in values.items()
    }
    for name in "qk":
        own = reference.rms_norm(heads[name], norms[f"{name}_norm"]) if norms else heads[name]
        heads[name] = reference.rope(own, **turning)
    return heads.values()


def angles(shape, interleaved=False):
    return {
        "cos": np.cos(3 * normal(shape, 7)),
        "sin": np.sin(3 * normal(shape, 7)),
        "interleaved": interleaved,
    }


@pytest.mark.parametrize(
    ("columns", "pairs", "interleaved", "has_norms", "dtype"),
    [
        *[(128, 64, False, True, "float16"), (128, 64, True, False, "bfloat16")],
        *[(64, 32, False, False, "float32"), (64, 32, True, True, "float16")],
        *[(128, 32, False, True, "float16"), (96, 48, True, False, "float16")],  # These run apart.
    ],
)
def test_edge_products_store_their_heads(
    eight_bits, continued, columns, pairs, interleaved, has_norms, dtype
):
    (w, values), x = projections(columns), normal((2, 150, 288))
    caches = [normal((2, 170, 3, columns), seed).astype(jnp.dtype(dtype)) for seed in (2, 3)]
    turning = angles((2, 150, pairs), interleaved)
    norms = {"q_norm": gains(columns), "k_norm": gains(columns, 3)} if has_norms else {}
    # The first sequence ends in padding, and the second runs past the end of its cache.
    places = {"offset": np.int32([7, 30]), "lengths": np.int32([140, 150])}
    step = jg.fuse(lambda *args: project_and_store(*args, columns, **turning, **norms, **places)[0])
    q, *stored = jax.device_get(step(w, x, caches))
    assert continued == ["rope_store"]

    of_q, *of_caches = expected_heads(values, x, columns, turning, norms)
    assert_nmse(q, of_q, LIMIT[None])
    is_new = np.zeros((2, 170), bool)
    is_new[0, 7:147] = is_new[1, 30:] = True
    for after, before, expected in zip(stored, caches, of_caches, strict=True):
        assert_nmse(after[is_new], np.concatenate(expected[:, :140]), LIMIT[None])
        assert_array_equal(after[~is_new], before[~is_new])


def test_edge_products_store_ragged_tokens_in_pages(eight_bits, continued):
    (w, values), x, turning = projections(128), normal((300, 288)), angles((300, 64))
    starts, offsets = np.int32([0, 1, 1, 200, 290]), np.int32([50, 0, 3, 16])
    table = np.random.default_rng(0).permutation(52).reshape(4, 13).astype(np.int32)
    caches = [np.zeros((52, 16, 3, 128), np.float16) for _ in "kv"]
    places = {"offset": offsets, "query_starts": starts, "page_table": table}
    _, *stored = jg.fuse(lambda *args: project_and_store(*args, 128, **turning, **places)[0])(
        w, x, caches
    )
    assert continued == ["rope_store"]

    sequences = np.repeat(np.arange(4), np.diff(starts))
    positions = np.arange(290) - starts[sequences] + offsets[sequences]
    _, *heads = expected_heads(values, x[None], 128, angles((1, 300, 64)), {})
    for after, expected, own in zip(stored, caches, heads, strict=True):
        expected[table[sequences, positions // 16], positions % 16] = own[0, :290]
        assert_nmse(after, expected, LIMIT[None])


def test_heads_that_something_else_needs_are_written(eight_bits, continued):
    (w, values), x = projections(64), normal((1, 40, 288))
    caches = [np.zeros((1, 40, 3, 64), np.float16) for _ in "kv"]
    _, k = jg.fuse(lambda *args: project_and_store(*args, 64, **angles((1, 40, 32))))(w, x, caches)
    assert not continued
    assert_nmse(k.reshape(1, 40, -1), x @ values["k"].T + normal(192, 3), LIMIT[None])


@pytest.mark.parametrize(
    ("tokens", "used", "has_norm", "shared", "dtype"),
    [
        (300, 8, True, False, "float32"),
        (257, 11, False, True, "bfloat16"),
        (70, 2, True, True, "float16"),
    ],
)
def test_edge_products_add_the_experts_before_them(
    eight_bits, continued, monkeypatch, tokens, used, has_norm, shared, dtype
):
    (w, _), (heads, _) = experts(3, 288, 96, shared), projections(64)
    x = normal((1, tokens, 288)).astype(jnp.dtype(dtype))
    routing = normal((1, tokens, used), 3), uneven_ids((1, tokens, used), 3)
    caches = [np.zeros((1, tokens, 3, 64), np.float16) for _ in "kv"]

    def layers(w, heads, x, routing, caches):
        x = x + jg.moe(x, *routing, **w)
        normed = jg.rms_norm(x, gains(288)) if has_norm else x
        return x, project_and_store(heads, normed, caches, 64, **angles((1, tokens, 32)))[0]

    together = jg.fuse(layers)(w, heads, x, routing, caches)
    assert continued == ["mul_mat", "rope_store"]
    monkeypatch.setattr(continuations, "_sums", lambda _: ())
    apart = jg.fuse(lambda *args: layers(*args))(w, heads, x, routing, caches)
    assert continued[2:] == ["rope_store"]
    jax.tree.map(assert_array_equal, together, apart)


@pytest.mark.parametrize("tokens", [1, 3])
def test_edge_an_mlp_runs_beside_experts(cuda, continued, tokens):
    (w, values), (mlp, of_mlp) = experts(16, 288, 96), experts(1, 288, 160, seed=5)
    x, ids, shares = normal((tokens, 288)), random_ids((tokens, 2), 16), normal((tokens, 2), 3)

    @jg.fuse
    def both(w, mlp, x):
        routed = jg.moe(jg.rms_norm(x, gains(288)), shares, ids, **w)
        hidden = jg.mul_mat(mlp["up"], jg.rms_norm(x, gains(288, 3)), gate=mlp["gate"])
        return routed, x + jg.mul_mat(mlp["down"], hidden)

    def through(own, x):
        return reference.glu("swiglu", x @ own["gate"].mT, x @ own["up"].mT) @ own["down"].mT

    routed, dense = both(w, {name: own[0] for name, own in mlp.items()}, x)
    assert continued == ["mul_mat"] * 2
    every = through(values, reference.rms_norm(x, gains(288)))
    assert_nmse(
        routed, (every[ids, np.arange(tokens)[:, None]] * shares[..., None]).sum(1), GLU_LIMIT[None]
    )
    assert_nmse(
        dense - x, through(of_mlp, reference.rms_norm(x, gains(288, 3)))[0], GLU_LIMIT[None]
    )


@pytest.mark.parametrize("shape", [(1, 2816), (37, 64), (300, 8200), (5, 333)])
def test_edge_norms_in_a_chain(cuda, continued, shape):
    def chain(norm, x, y, gain):
        first = norm(x, gain[0])
        both = first + norm(y, gain[1])
        total = x + norm(both, gain[2])
        return first, norm(norm(total, gain[3]) + first, gain[4])

    x, y, gain = normal(shape), 3 * normal(shape, 2), [gains(shape[1], seed) for seed in range(5)]
    results = jg.fuse(lambda *args: chain(jg.rms_norm, *args))(x, y, gain)
    assert continued == ["rms_norm"] * 3
    for result, expected in zip(results, chain(reference.rms_norm, x, y, gain), strict=True):
        assert_nmse(result, expected, LIMIT["highest"])


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("tokens", "count", "used", "keywords"),
    [
        (1, 32, 8, {}),
        (3, 130, 6, {"normalize": True, "scale": 2.5}),
        (2, 256, 4, {"scoring": "sigmoid", "bias": normal(256, 6)}),
        (1, 500, 3, {}),  # This and the next run apart.
        (2, 64, 4, {"groups": 4, "top_groups": 2}),
    ],
)
def test_edge_experts_route_themselves(cuda, continued, tokens, count, used, keywords, shared):
    (w, _), x = experts(count, 64, 96, shared), normal((tokens, 64))
    logits, real = np.round(2 * normal((tokens, count), 3)), np.arange(tokens) != 1  # With ties.

    def block(w, x, logits):
        shares, ids = jg.route(logits, used, **keywords)
        ids = jnp.where(real[:, None], ids, -1)
        return jg.moe(x, shares, ids, **w), shares, ids

    together = jg.fuse(block)(w, x, logits)
    assert continued == ["moe"]
    for result, apart in zip(together, jax.jit(block)(w, x, logits), strict=True):
        assert_array_equal(result, apart)
