import jax
import ml_dtypes
import numpy as np
import pytest
from cases import (
    by_tile,
    expert_matrices,
    native_on_one_cpu_path,
    normal,
    on_one_cpu_path,
    primitives,
    thinned,
    uneven_ids,
    unit_weights,
    weights,
)
from kernel_paths import CPU, CUDA, PLAIN
from limits import GLU_LIMIT, LIMIT, LIMIT_FOR
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference

# With 4 ids a token, CUDA takes these to the matvec, the small-batch kernel and the tiled one.
BATCHES = [(2, 6), (100, 100), (200, 6)]
batches = pytest.mark.parametrize(("tokens", "experts"), BATCHES)


def inputs(tokens, experts, width, dtype=np.float32):
    return (
        normal((tokens, width), dtype=dtype),
        normal((tokens, 4), 9),
        uneven_ids((tokens, 4), experts),
    )


@thinned(
    ("gate_type", "precision", "tokens", "experts"),
    [
        (gate, precision, *batch)
        for gate in ("MXFP4", "Q8_0")
        for precision in GLU_LIMIT
        for batch in BATCHES
    ],
    [("Q8_0", "highest", 2, 6), ("MXFP4", None, 100, 100), ("MXFP4", "highest", 200, 6)],
    whole=[CPU[0], *CUDA],
    part=PLAIN,
)
def test_edge_every_option(backend, gate_type, precision, tokens, experts):
    shared = {"shared_gate": "Q5_1", "shared_up": "F16", "shared_down": "Q4_0"}
    keywords, values = expert_matrices(
        experts, 96, 64, gate=gate_type, up="MXFP4", down="Q5_0", **shared
    )
    sizes = {"gate_bias": 64, "up_bias": 64, "down_bias": 96}
    biases = {name: 4 * normal((experts, n), i) for i, (name, n) in enumerate(sizes.items())}
    operands = inputs(tokens, experts, 96)
    y = jg.moe(*operands, **keywords, **biases, glu="swiglu_oai", precision=precision)
    assert_nmse(
        y, reference.moe(*operands, **values, **biases, glu="swiglu_oai"), GLU_LIMIT[precision]
    )


@pytest.mark.parametrize(
    ("activation", "tokens", "experts"),
    [(name, 2, 6) for name in (None, "relu", "relu2", "gelu", "gelu_erf", "gelu_quick")]
    + [(name, *batch) for name in ("silu", "relu2") for batch in BATCHES[1:]],
)
@on_one_cpu_path("cpu-plain")
def test_edge_experts_without_a_gate(backend, activation, tokens, experts):
    keywords, values = expert_matrices(
        experts, 96, 64, up="Q4_0", down="Q8_0", shared_up="Q8_0", shared_down="F16"
    )
    given = {"up_bias": normal((experts, 64)), "activation": activation}
    operands = inputs(tokens, experts, 96)
    expected = reference.moe(*operands, **values, **given)
    assert_nmse(jg.moe(*operands, **keywords, **given), expected, GLU_LIMIT[None])


def test_the_references_activations_by_hand():
    one = np.ones((1, 1, 1))
    wanted = {"silu": 1.761594, "relu": 2, "relu2": 4, "gelu": 1.954598, "gelu_erf": 1.954500}
    for name, value in (wanted | {"gelu_quick": 1.935659}).items():
        y = reference.moe([[2.0]], [[1.0]], [[0]], up=one, down=one, activation=name)
        assert y.item() == pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize(("tokens", "experts"), [(1, 6), *BATCHES])
@pytest.mark.parametrize("shared_type", ["Q4_K", "Q8_0"])
@on_one_cpu_path("cpu-plain")
def test_edge_a_weighted_shared_expert(backend, shared_type, tokens, experts):
    keywords, values = expert_matrices(experts, 256, 256, gate="Q4_K", up="Q4_K", down="Q6_K")
    shared = dict.fromkeys(("shared_gate", "shared_up", "shared_down"), shared_type)
    more, more_values = expert_matrices(experts, 256, 512, **shared)
    operands, weight = inputs(tokens, experts, 256), normal((tokens, 1), 4)
    y = jg.moe(*operands, **keywords, **more, shared_weight=weight)
    expected = reference.moe(*operands, **values, **more_values, shared_weight=weight)
    assert_nmse(y, expected, GLU_LIMIT[None])


@batches
@pytest.mark.parametrize(
    ("qtype", "width", "hidden", "scale_shape"),
    [
        ("Q4_K", 256, 80, (1, 1)),
        ("Q5_0", 96, 48, (96, 1)),
        ("MXFP4", 192, 144, (1, 1)),
        ("Q8_0", 32, 7, (14, 1)),
        ("F8_E4M3", 144, 128, (2, 2)),
        ("F8_E4M3", 131, 80, (2, 2)),
    ],
)
@native_on_one_cpu_path
def test_edge_a_merged_gate(native, qtype, width, hidden, scale_shape, tokens, experts):
    shape = experts, 2 * hidden, width
    w, merged = weights(qtype, shape)
    scale = (2 + normal((experts, *scale_shape)) / 3) / np.sqrt(width * np.mean(merged**2))
    merged = merged * (by_tile(scale, shape) if scale_shape == (2, 2) else scale)
    bias, (down, down_values) = normal(shape[:2], 2), unit_weights("F16", (experts, width, hidden))
    operands = inputs(tokens, experts, width)
    gate_up = jg.QuantizedArray(w.data, qtype, scale.astype(np.float32))
    y = jg.moe(*operands, gate_up=gate_up, gate_up_bias=bias, down=down)
    expected = reference.moe(*operands, gate_up=merged, gate_up_bias=bias, down=down_values)
    assert_nmse(y, expected, GLU_LIMIT[None])


@on_one_cpu_path("cpu-plain")
def test_a_merged_gate_is_not_copied(backend):
    (gate_up, merged), (down, values) = (
        unit_weights("Q8_0", shape) for shape in [(200, 512, 128), (200, 128, 256)]
    )
    operands = inputs(1, 200, 128)
    moe = jax.jit(lambda *a: jg.moe(*a[:3], gate_up=a[3], down=a[4], precision="highest"))
    program = moe.lower(*operands, gate_up, down).compile()
    assert program.memory_analysis().temp_size_in_bytes < gate_up.nbytes / 2
    expected = reference.moe(*operands, gate_up=merged, down=values)
    assert_nmse(program(*operands, gate_up, down), expected, LIMIT["highest"])


@batches
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@native_on_one_cpu_path
def test_edge_half_precision_and_the_same_bits_each_time(native, dtype, tokens, experts):
    keywords, values = expert_matrices(experts, 256, 256, gate="Q4_K", up="Q4_K", down="Q6_K")
    operands = inputs(tokens, experts, 256, dtype)
    y = jg.moe(*operands, **keywords)
    assert y.dtype == dtype
    assert_nmse(y, reference.moe(*operands, **values), GLU_LIMIT[None])
    for _ in range(5):
        assert_array_equal(jg.moe(*operands, **keywords), y)


@pytest.mark.parametrize(("width", "hidden", "used"), [(33, 5, 11), (64, 60_000, 1)])
@native_on_one_cpu_path
def test_edge_odd_widths_and_long_rows(native, width, hidden, used):
    keywords, values = expert_matrices(2, width, hidden, gate="F32", up="F16", down="BF16")
    operands = normal((3, width)), normal((3, used), 2), uneven_ids((3, used), 2).clip(0, 1)
    assert_nmse(
        jg.moe(*operands, **keywords),
        reference.moe(*operands, **values),
        LIMIT_FOR["float weights through a GLU"],
    )


@batches
@on_one_cpu_path("cpu-plain")
def test_padding_tokens(backend, tokens, experts):
    keywords, _ = expert_matrices(experts, 32, 32, gate="Q8_0", up="Q8_0", down="Q8_0")
    x, scores, ids = inputs(tokens + 2, experts, 32)
    clean = np.asarray(jg.moe(x, scores, ids, **keywords))
    x, scores, ids = x.copy(), scores.copy(), ids.copy()
    x[:2], scores[:2], ids[0], ids[1] = np.nan, np.nan, 0, -1
    y = np.asarray(jg.moe(x, scores, ids, **keywords))
    assert np.isnan(y[0]).all()
    assert_array_equal(y[1], 0)
    assert_array_equal(y[2:], clean[2:])


@native_on_one_cpu_path
def test_a_chain_of_blocks_with_routing(native):
    keywords, values = expert_matrices(16, 256, 512, gate="Q4_K", up="Q4_K", down="Q4_K")
    logits, x = normal((6, 1, 16), 3), normal((1, 256))

    @jax.jit
    def chain(x, keywords):
        for layer in logits:
            x += jg.moe(x, *jg.route(layer, 4), **keywords, precision="highest") / 64
        return x

    y = chain(x, keywords)
    for layer in logits.astype(float):
        ids = np.argsort(-layer)[:, :4]
        scores = np.exp(np.take_along_axis(layer, ids, 1))
        x = x + reference.moe(x, scores / scores.sum(), ids, **values) / 64
    assert_nmse(y, x, LIMIT["highest"])


@pytest.mark.parametrize(("tokens", "used"), [((), 2), ((2, 3), 2), ((0,), 2), ((3,), 0)])
@on_one_cpu_path("cpu-plain")
def test_any_token_axes(backend, tokens, used):
    keywords, values = expert_matrices(3, 32, 32, gate="Q8_0", up="Q8_0", down="Q8_0")
    x, scores, ids = normal((*tokens, 32)), normal((*tokens, used)), np.ones((*tokens, used), int)
    flat = [a.reshape(np.prod(tokens, dtype=int), a.shape[-1]) for a in (x, scores, ids)]
    y = jg.moe(x, scores, ids, **keywords, precision="highest")
    np.testing.assert_allclose(y, reference.moe(*flat, **values).reshape(x.shape), atol=1e-3)


@on_one_cpu_path("cpu-plain")
def test_vmap(backend):
    shared = {"shared_gate": "Q8_0", "shared_up": "Q8_0", "shared_down": "Q8_0"}
    keywords, values = expert_matrices(3, 32, 64, gate="Q8_0", up="Q4_0", down="Q8_0", **shared)
    operands = inputs(5, 3, 32)

    def moe(x, scores, ids, keywords):
        return jg.moe(x, scores, ids, **keywords, precision="highest")

    over_tokens = jax.vmap(moe, (0, 0, 0, None))
    names = primitives(over_tokens, *operands, keywords)
    assert names.count("jaxggml_moe") == 1
    assert not {"scan", "while"} & set(names)
    assert_nmse(
        over_tokens(*operands, keywords), reference.moe(*operands, **values), LIMIT["highest"]
    )

    other = {name: w if "shared" in name else w[::-1] for name, w in keywords.items()}
    both = jax.tree.map(lambda *leaves: np.stack(leaves), keywords, other)
    expected = [moe(*operands, each) for each in (keywords, other)]
    assert_nmse(jax.vmap(moe, (None, None, None, 0))(*operands, both), expected, LIMIT["highest"])


SHARED = {"shared_gate": (8, 32), "shared_up": (8, 32), "shared_down": (32, 8)}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"activation": "tanh"}, "unknown activation 'tanh'; known: silu, relu, relu2"),
        ({"glu": "geglu"}, "glu 'geglu' needs a gate; without one, pass activation"),
        ({"activation": "relu", "gate": normal((3, 8, 32))}, "activation is for experts without"),
    ],
)
def test_refuses_an_activation_that_would_be_ignored(keywords, message):
    with pytest.raises(ValueError, match=f"moe: {message}"):
        jg.moe(*inputs(2, 3, 32), up=normal((3, 8, 32)), down=normal((3, 32, 8)), **keywords)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"up": None}, "pass either up, with or without a gate, or gate_up"),
        ({"gate_up": (3, 16, 32)}, "pass either up, with or without a gate, or gate_up"),
        ({"gate_up_bias": (3, 16)}, "pass either up, with or without a gate, or gate_up"),
        ({"gate": None, "gate_bias": (3, 8)}, "gate_bias needs a gate"),
        ({"shared_weight": (5,)}, "a shared expert needs shared_gate"),
        ({"gate": None, **SHARED}, "a shared expert needs no gate, as the others"),
        ({"shared_weight": (4,), **SHARED}, r"shared_weight must have shape \(5,\), got \(4,\)"),
        ({"gate": (3, 9, 32)}, r"gate has shape \(3, 9, 32\), but up has \(3, 8, 32\)"),
        ({"down": (3, 8, 32)}, r"down must be \[E, D, F\] with D = 32, got \(3, 8, 32\)"),
        ({"down": (4, 32, 8)}, r"up must have shape \(4, 8, 32\), got \(3, 8, 32\)"),
        ({"gate": None, "up": None, "gate_up": (3, 8, 32)}, r"gate_up must have shape \(3, 16,"),
        ({"down_bias": (3, 8)}, r"down_bias must have shape \(3, 32\)"),
        ({"shared_up": (8, 32)}, "a shared expert needs shared_gate, shared_up and shared_down"),
        (
            {"weights": (5, 3)},
            r"x, weights and ids must be .* got \(5, 32\), \(5, 3\) and \(5, 2\)",
        ),
    ],
)
def test_refuses(change, message):
    shapes = {"x": (5, 32), "weights": (5, 2), "gate": (3, 8, 32), "up": (3, 8, 32)}
    shapes = shapes | {"down": (3, 32, 8)} | change
    with pytest.raises(ValueError, match=f"moe: .*{message}"):
        jg.moe(ids=np.zeros((5, 2), int), **{k: normal(v) for k, v in shapes.items() if v})
