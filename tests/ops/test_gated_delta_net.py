import functools

import jax
import ml_dtypes
import numpy as np
import pytest
from attention_cases import assert_rows, precisions
from cases import normal, on_each_platform, on_one_cpu_path, owned, quick_jit
from limits import DELTA_LIMIT, LIMIT_FOR
from numpy.testing import assert_array_equal
from recurrent_cases import LAYOUTS, delta_operands, unit, with_nan_in_padding

import jaxggml as jg
from jaxggml._ops.gated_delta_net import plain
from jaxggml.testing import assert_nmse, reference

NAMES = "q", "k", "v", "g", "beta", "state"


def check(backend, operands, **keywords):
    expected, expected_state = reference.gated_delta_net(*operands, **keywords)
    untouched = (expected_state == operands[-1]).all((1, 2, 3))
    for precision in precisions(backend):
        out, state = jg.gated_delta_net(
            *operands, **keywords, precision=precision, preferred_element_type=np.float32
        )
        assert_rows(out, expected, DELTA_LIMIT[precision])
        assert_nmse(state, expected_state, DELTA_LIMIT[precision])
        assert_array_equal(np.asarray(state)[untouched], operands[-1][untouched])


def test_the_reference_by_hand():
    """The second token halves the state, reads 3 where it wants 5, and closes half of that gap."""
    key = np.float32([[[[1, 0]], [[1, 0]]]])
    v, g, beta = np.float32([[[[6]], [[5]]]]), np.log([[[1], [0.5]]]), np.float32([[[1], [0.5]]])
    out, state = reference.gated_delta_net(key + 1, key, v, g, beta, [[[[9], [2]]]], scale=1)
    np.testing.assert_allclose(out.ravel(), [2 * 6 + 2, 2 * 4 + 1])
    np.testing.assert_allclose(state.ravel(), [4, 1])


@pytest.mark.parametrize("layout", LAYOUTS)
@on_one_cpu_path("cpu-plain")
def test_edge_every_layout(backend, layout):
    tokens, states, keywords = LAYOUTS[layout]
    *by_token, state = delta_operands(tokens, states)
    check(
        backend, (*(with_nan_in_padding(x, tokens, keywords) for x in by_token), state), **keywords
    )


@pytest.mark.parametrize(
    ("heads", "columns", "tiled"),
    [
        ((1, 1), (1, 1), False),
        ((2, 6), (128, 128), True),
        ((2, 6), (128, 128), False),
        ((1, 3), (96, 192), True),
        ((1, 5), (64, 16), False),
        ((3, 3), (7, 20), True),
        ((1, 2), (256, 36), False),
        ((1, 1), (260, 5), False),
    ],
    ids=str,
)
def test_edge_sizes(native, heads, columns, tiled):
    operands = delta_operands((2, 70), 2, heads, columns)
    check(native, operands, lengths=np.array([70, 3]), tiled_heads=tiled, scale=0.7)


@on_each_platform("cpu-plain")
def test_tiled_heads_are_a_permutation_of_grouped_ones(backend):
    q, k, v, g, beta, state = delta_operands((1, 20), 1, (2, 6))
    order = np.arange(6).reshape(2, 3).T.ravel()
    grouped, _ = jg.gated_delta_net(q, k, v, g, beta, state, precision="highest")
    tiled, _ = jg.gated_delta_net(
        *(q, k, v[:, :, order], g[..., order], beta[..., order], state[:, order]),
        tiled_heads=True,
        precision="highest",
    )
    assert_nmse(tiled, grouped[:, :, order], DELTA_LIMIT["highest"])


def test_edge_many_large_states(cuda):
    """They are fetched ahead, except for sequences that are empty, long or without a slot."""
    counts, slots = np.resize([1, 1, 0, 2, 33], 13), np.array([*range(11, 0, -1), -1, 12])
    operands = delta_operands((counts.sum(),), 12, (8, 32), (128, 128))
    check(cuda, operands, query_starts=np.cumsum([0, *counts]), slots=slots)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_edge_16_bit_floats(native, dtype):
    q, k, v, g, beta, state = delta_operands((2, 70), 2, dtype=dtype)
    operands = q, k, v, g.astype(dtype), beta.astype(dtype), state
    lengths = np.array([70, 2])
    out, new = jg.gated_delta_net(*operands, lengths=lengths)
    assert (out.dtype, new.dtype) == (dtype, np.float32)
    expected, _ = reference.gated_delta_net(*operands, lengths=lengths)
    assert_nmse(out, expected, LIMIT_FOR["16-bit floats"])


DECAYS = {
    "none": np.zeros_like,
    "strong": lambda g: 60 * g - 20,
    "some tokens forget everything": lambda g: np.where(normal(g.shape) > 1.5, -np.inf, g / 50),
    "weak after huge": lambda g: np.where(normal(g.shape) > 1, np.float32(-1e6), g / 50),
}


@pytest.mark.parametrize("decay", DECAYS)
@on_one_cpu_path("cpu-plain")
def test_any_decay_is_stable(backend, decay):
    q, k, v, g, beta, state = delta_operands((1, 200), 1)
    check(backend, (q, k, v, np.float32(DECAYS[decay](g)), beta, state))


@on_one_cpu_path("cpu-plain")
def test_one_key_that_is_overwritten_again_and_again(backend):
    """Each correction then undoes the one before, which is the hardest case for a chunk."""
    q, k, v, g, beta, state = delta_operands((1, 130), 1, (1, 2), (128, 32))
    k = unit(np.broadcast_to(k[:, :1], k.shape) + normal(k.shape) / 100)
    check(backend, (q, k, v, g / 100, np.full_like(beta, 0.98), state))


def test_a_long_prompt(cuda):
    check(cuda, delta_operands((1, 2000), 1, (2, 4), (128, 128)))


def test_many_sequences(cuda):
    """More than a warp looks at together, and enough for the widest thread blocks."""
    lengths = np.resize([1, 0, 70, 1, 20, 1], 80)
    starts = np.cumsum([0, *lengths])
    check(cuda, delta_operands((starts[-1],), 80, (1, 4), (16, 128)), query_starts=starts)


@on_one_cpu_path("cpu-plain")
def test_a_nan_stays_in_its_sequence(backend):
    q, k, v, g, beta, state = delta_operands((100,), 3)
    k[40], starts = np.nan, np.array([0, 30, 60, 100])
    out, new = jg.gated_delta_net(q, k, v, g, beta, state, query_starts=starts)
    assert np.isnan(out[40:60]).all() and np.isnan(new[1]).all()
    assert np.isfinite(np.delete(out, np.s_[30:60], 0)).all() and np.isfinite(new[::2]).all()


def test_edge_traced_starts_that_make_no_sense_stay_in_bounds(native):
    starts = jax.device_put(np.int32([140, -7, 2**31 - 1, 3, 150, 0, 150, 20]))
    _, state = jg.gated_delta_net(*delta_operands((150,), 7), query_starts=starts)
    assert np.isfinite(state[1]).all()


@on_each_platform()
def test_a_donated_state_is_written_in_place(backend):
    operands = owned(delta_operands((2, 1), 2))
    address = operands[-1].unsafe_buffer_pointer()
    _, new = jax.jit(jg.gated_delta_net, donate_argnums=5)(*operands)
    assert new.unsafe_buffer_pointer() == address


@on_each_platform()
@pytest.mark.parametrize(
    ("tokens", "states", "keywords"),
    [((2, 0), 2, {}), ((0,), 2, {"query_starts": [0, 0, 0]}), ((3,), 0, {"query_starts": [0]})],
)
def test_no_tokens_leave_the_state_alone(backend, tokens, states, keywords):
    operands = delta_operands(tokens, states)
    out, state = jg.gated_delta_net(*operands, **keywords)
    assert_array_equal(out, np.zeros_like(operands[2]), strict=True)
    assert_array_equal(state, operands[-1], strict=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": normal((2, 3, 2, 16))}, ValueError, r"needs q and k \[B, T, Hk, Dk\]"),
        ({"g": normal((2, 3, 2))}, ValueError, r"g and beta \[B, T, Hv\]"),
        ({"state": normal((2, 4, 48, 32))}, ValueError, r"state \(2, 4, 48, 32\)"),
        ({"query_starts": [0, 3, 6]}, ValueError, r"needs q and k \[tokens, Hk, Dk\]"),
        (dict.fromkeys("qk", normal((2, 3, 3, 32))), ValueError, "key heads must divide"),
        ({"state": normal((2, 4, 32, 48), 1, np.float16)}, TypeError, "state must be float32"),
        ({"scale": np.inf}, ValueError, "scale must be finite"),
        ({"slots": [0, 0]}, ValueError, "several sequences would write slot 0"),
    ],
)
def test_refuses(change, error, message):
    given = dict(zip(NAMES, delta_operands((2, 3), 2), strict=True))
    with pytest.raises(error, match=f"gated_delta_net: .*{message}"):
        jg.gated_delta_net(**given | change)


@pytest.mark.parametrize("layout", ["a prompt", "ragged with padding and slots"])
def test_the_gradient_through_groups_of_chunks(monkeypatch, layout):
    monkeypatch.setattr(plain, "_CHUNK", 7)  # Neither layout then fills its last group.
    monkeypatch.setattr(plain, "_MOST_KEPT_STATES", 2)
    tokens, states, keywords = LAYOUTS[layout]
    operands = delta_operands(tokens, states, heads=(1, 2), columns=(12, 4))
    weights = normal(operands[2].shape, 7), normal(operands[-1].shape, 8)

    def loss(function, operands, **more):
        results = function(*operands, **keywords, **more)
        return sum((w * y).sum() for w, y in zip(weights, results, strict=True))

    def slope(i, direction, step=1e-6):
        def at(side):
            moved = [x + side * direction if i == j else x for j, x in enumerate(operands)]
            return loss(reference.gated_delta_net, moved)

        return (at(step) - at(-step)) / (2 * step)

    ours = functools.partial(loss, jg.gated_delta_net, precision="highest")
    grads = quick_jit(jax.grad(ours))(operands)
    directions = [normal(x.shape, 9, np.float64) for x in operands]
    expected = [slope(i, direction) for i, direction in enumerate(directions)]
    assert_nmse(np.array([*map(np.vdot, directions, map(np.asarray, grads))]), expected, 1e-9)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_the_gradient_keeps_few_states(is_ragged):
    chunks, state = 4096, jax.ShapeDtypeStruct((1, 1, 128, 256), np.float32)
    tokens = (64 * chunks,) if is_ragged else (1, 64 * chunks)
    keywords = {"query_starts": np.array([0, *tokens])} if is_ragged else {}
    sizes = (1, 128), (1, 128), (1, 256), (1,), (1,)
    operands = [jax.ShapeDtypeStruct((*tokens, *own), np.float32) for own in sizes]

    def backward_pass(*operands):
        return jax.vjp(functools.partial(jg.gated_delta_net, **keywords), *operands)[1]

    kept = jax.tree.leaves(jax.eval_shape(backward_pass, *operands, state))
    assert 0 < sum(x.size for x in kept if x.shape[-2:] == (128, 256)) < 70 * state.size
