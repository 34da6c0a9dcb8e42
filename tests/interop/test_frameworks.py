"""Stock Flax and Equinox models on quantized weights, and Orbax checkpoints of them."""

import itertools
import runpy
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from cases import normal, primitives
from flax import linen, nnx
from limits import LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, random_weights

TOKENS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(32, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 32, decode=False, keep_rngs=False, rngs=rngs)
        self.up, self.down = nnx.Linear(32, 64, rngs=rngs), nnx.Linear(64, 32, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norm(x))
        return x + self.down(nnx.gelu(self.up(x)))


class NnxDecoder(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(10, 32, rngs=rngs)
        self.first = Block(rngs)
        self.stack = jax.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs()))

    def __call__(self, tokens):
        layers = nnx.scan(nnx.remat(Block.__call__), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return self.embed.attend(layers(self.stack, self.first(self.embed(tokens))))


class LinenDecoder(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        x = linen.MultiHeadAttention(4)(linen.Embed(10, 32)(tokens))
        return linen.Dense(10)(linen.LayerNorm()(x))


class EquinoxDecoder(eqx.Module):
    embed: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    stack: eqx.nn.Sequential

    def __init__(self, key):
        def layer(key):
            return eqx.nn.Sequential([eqx.nn.LayerNorm(32), eqx.nn.MLP(32, 32, 64, 1, key=key)])

        self.embed = eqx.nn.Embedding(10, 32, key=key)
        self.attention = eqx.nn.MultiheadAttention(4, 32, key=key)
        self.stack = eqx.filter_vmap(layer)(jax.random.split(key))

    def __call__(self, tokens):
        arrays, rest = eqx.partition(self.stack, eqx.is_array)

        def step(x, layer):
            return x + jax.vmap(eqx.combine(layer, rest))(x), None

        x = jax.vmap(self.embed)(tokens)
        return jax.lax.scan(step, self.attention(x, x, x), arrays)[0]


def call(model, *args):
    return model(*args)


def initialized(make):
    """What `make` gives, with random parameters. The libraries' initializers compile slowly."""
    seeds = itertools.count()

    def fill(x):
        return jnp.asarray(normal(x.shape, next(seeds)) / 6) if hasattr(x, "shape") else x

    return jax.tree.map(fill, eqx.filter_eval_shape(make))


@pytest.fixture(scope="module")
def nnx_decoder():
    return initialized(lambda: NnxDecoder(nnx.Rngs(0)))


def dequantized(tree):
    def is_quantized(node):
        return isinstance(node, jg.QuantizedArray | jg.QuantizedKernel)

    return jax.tree.map(
        lambda w: w.dequantize() if is_quantized(w) else w, tree, is_leaf=is_quantized
    )


def check(apply, model, jit, products):
    small, run = jg.quantize_tree(model, "Q8_0"), jg.quantized(apply, strict=True)
    names = primitives(lambda: run(small, TOKENS))
    assert names.count("jaxggml_mul_mat") == products
    assert names.count("jaxggml_get_rows") == 1
    assert "jaxggml_dequantize" not in names
    with jax.default_matmul_precision("highest"):
        y, original = jit(run)(small, TOKENS), jit(apply)
        assert_nmse(y, original(dequantized(small), TOKENS), LIMIT["highest"])
        assert_nmse(y, original(model, TOKENS), 1e-3)


def test_nnx(nnx_decoder):
    check(call, nnx_decoder, nnx.jit, products=6 + 6 + 1)


def test_linen():
    model = LinenDecoder()
    check(
        model.apply, initialized(lambda: model.init(jax.random.key(0), TOKENS)), jax.jit, products=5
    )


def test_equinox():
    model = initialized(lambda: EquinoxDecoder(jax.random.key(0)))
    check(lambda model, tokens: jax.vmap(model)(tokens), model, eqx.filter_jit, products=6)


def test_a_model_or_its_method_may_be_the_function():
    x, key = normal(32), jax.random.key(0)
    for make in (
        lambda: nnx.Linear(32, 8, use_bias=False, rngs=nnx.Rngs(0)),
        lambda: eqx.nn.Linear(32, 8, False, key=key),
    ):
        small = jg.quantize_tree(initialized(make), "Q4_0")
        expected = jg.mul_mat(jg.QuantizedArray(*jax.tree.leaves(small), "Q4_0"), x)
        assert_array_equal(jg.quantized(small)(x), expected)
        assert_array_equal(jg.quantized(small.__call__)(x), expected)


def test_new_state_comes_back_with_the_model():
    attention = initialized(
        lambda: nnx.MultiHeadAttention(2, 32, decode=True, keep_rngs=False, rngs=nnx.Rngs(0))
    )
    attention.init_cache((1, 3, 32))
    small, x = jg.quantize_tree(attention, "Q8_0"), normal((1, 3, 32))
    with jax.default_matmul_precision("highest"):
        causal = np.tri(3, dtype=bool)
        expected = jax.jit(lambda m: m(x, mask=causal, decode=False))(dequantized(small))
        step = jax.jit(jg.quantized(lambda model, x: (model(x), model), strict=True))
        for i in range(3):
            y, small = step(small, x[:, i : i + 1])
            assert_nmse(y[:, 0], expected[:, i], LIMIT["highest"])


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 32, decode=True, keep_rngs=False, rngs=rngs)
        self.dropout, self.norm = nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(32, rngs=rngs)
        self.same_dropout = self.dropout

    def __call__(self, x):
        y = self.same_dropout(self.dropout(self.attention(x)))
        self.peak = nnx.Intermediate(y.max())  # At first, a new attribute.
        return self.norm(y)


@pytest.mark.parametrize("jit", [nnx.jit, lambda function: function], ids=["jit", "eager"])
def test_an_nnx_model_keeps_its_state_as_under_nnx_jit(jit):
    model = Stateful(nnx.Rngs(0))
    model.attention.init_cache((4, 4, 32))
    small = jg.quantize_tree(model, "Q8_0")
    small.same_dropout = small.dropout  # A pytree has no shared parts.
    floats = dequantized(small)
    floats.same_dropout = floats.dropout
    ours, theirs = jit(jg.quantized(call, strict=True)), nnx.jit(call)
    with jax.default_matmul_precision("highest"):
        for x in normal((3, 4, 1, 32)):
            assert_nmse(ours(small, x), theirs(floats, x), LIMIT["highest"])
    assert small.attention.cache_index[...] == 3
    assert_nmse(small.norm.mean[...], floats.norm.mean[...], LIMIT["highest"])
    assert_nmse(small.peak[...], floats.peak[...], LIMIT["highest"])
    assert isinstance(small.attention.out.kernel.get_value(), jg.QuantizedKernel)


def test_jit_may_close_over_a_model_that_does_not_change(nnx_decoder):
    small = jg.quantize_tree(nnx_decoder, "Q8_0")
    before = jax.tree.leaves(small)
    run = jg.quantized(small, strict=True)
    assert_nmse(jax.jit(run)(TOKENS), run(TOKENS), 1e-3)
    assert list(map(id, jax.tree.leaves(small))) == list(map(id, before))


@pytest.mark.parametrize(
    ("make", "inputs", "stored"),
    [
        (lambda rngs: nnx.LinearGeneral(64, (32, 4), use_bias=False, rngs=rngs), (64,), (128, 64)),
        (lambda rngs: nnx.LinearGeneral((4, 16), 8, axis=(1, 2), rngs=rngs), (4, 16), (8, 64)),
        (lambda rngs: nnx.Einsum("bd,dhk->bhk", (64, 32, 4), rngs=rngs), (64,), (128, 64)),
        (lambda rngs: nnx.Einsum("bd,kd->bk", (32, 64), rngs=rngs), (64,), (32, 64)),
    ],
)
def test_blocks_run_along_what_an_nnx_layer_sums_over(make, inputs, stored):
    layer, x = initialized(lambda: make(nnx.Rngs(0))), normal((2, *inputs))
    small = jg.quantize_tree(layer, "Q8_0")
    assert jax.tree.leaves(small.kernel)[0].shape == (stored[0], jg.QType.Q8_0.row_bytes(stored[1]))
    assert_nmse(jg.quantized(call, strict=True)(small, x), layer(x), 5e-4)


@pytest.mark.parametrize("use_bias", [True, False])
def test_a_linen_kernel_is_told_by_its_bias_or_else_by_its_use(use_bias):
    layer, x = linen.DenseGeneral((32, 4), use_bias=use_bias), normal((2, 64))
    parameters = layer.init(jax.random.key(0), x)
    run, small = jg.quantized(layer.apply, strict=True), jg.quantize_tree(parameters, "Q8_0")
    if use_bias:
        assert_nmse(run(small, x), layer.apply(parameters, x), 5e-4)
    else:
        with pytest.raises(ValueError, match="sums over neither the weight's blocks nor its rows"):
            run(small, x)


@pytest.mark.parametrize(
    ("shape", "names", "stored"),
    [
        ((64, 8), (None, "model"), ("model", None)),
        ((64, 8), ("model",), (None, "model")),
        ((3, 64, 8), ("layers", "data", "model"), ("layers", "model", "data")),
    ],
)
def test_the_same_logical_axis_stays_split(shape, names, stored):
    value = jnp.asarray(normal(shape))
    boxes = {
        "nnx": {"kernel": nnx.Param(value, out_sharding=names, eager_sharding=False)},
        "linen": {"kernel": linen.Partitioned(value, names)},
    }
    small = jg.quantize_tree(boxes, "Q8_0")
    assert nnx.get_partition_spec(small["nnx"])["kernel"].get_value() == jax.P(*stored)
    assert linen.get_partition_spec(small["linen"])["kernel"] == jax.P(*stored)
    assert boxes["nnx"]["kernel"].out_sharding == names


def test_an_attention_kernel_stays_split_by_heads():
    def kernel(shape, *names):
        return {"kernel": linen.Partitioned(jnp.asarray(normal(shape)), names)}

    tree = {
        "query": kernel((32, 4, 8), None, "h", None),
        "out": kernel((4, 8, 32), "h", None, None),
    }
    specs = linen.get_partition_spec(jg.quantize_tree(tree, "Q8_0"))
    assert specs == {"query": {"kernel": jax.P("h", None)}, "out": {"kernel": jax.P(None, "h")}}


def test_a_checkpoint_with_layers_left_in_floats_restores(tmp_path):
    """The rule is the changelog's, for checkpoints from before such layers had a fallback."""
    floats = {"wide": {"kernel": jnp.ones((256, 8))}, "odd": {"kernel": jnp.ones((576, 8))}}
    saved = floats | {"wide": {"kernel": jg.quantize(floats["wide"]["kernel"].T, "Q4_K").T}}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", saved)
        checkpointer.wait_until_finished()
        target = jg.quantize_tree(floats, lambda path, x: "Q4_K" if "odd" not in path else None)
        restored = checkpointer.restore(tmp_path / "saved", target)
    jax.tree.map(assert_array_equal, restored, saved)


def test_gradients_of_nnx_adapters():
    def loss(model):
        return jnp.sum(model(normal((3, 32))) ** 2)

    def gradients(function, model):
        return nnx.jit(nnx.grad(function, argnums=nnx.DiffState(0, nnx.LoRAParam)))(model)

    def make():
        layers = (nnx.LoRALinear(32, 32, lora_rank=2, rngs=nnx.Rngs(0)) for _ in range(2))
        return nnx.Sequential(*layers)

    small = jg.quantize_tree(initialized(make), "Q4_0")
    with jax.default_matmul_precision("highest"):
        found = gradients(jg.quantized(loss, strict=True), small)
        expected = gradients(loss, dequantized(small))
    assert len(jax.tree.leaves(found)) == 4
    jax.tree.map(lambda a, b: assert_nmse(a, b, LIMIT["highest"]), found, expected)


def test_gradients_of_equinox_biases():
    def loss(model):
        return jnp.sum(model(normal(32)) ** 2)

    def make():
        return eqx.nn.MLP(32, 32, 32, 1, key=jax.random.key(0))

    small = jg.quantize_tree(initialized(make), "Q4_0")
    with jax.default_matmul_precision("highest"):
        found = eqx.filter_jit(eqx.filter_grad(jg.quantized(loss, strict=True)))(small)
        expected = eqx.filter_jit(eqx.filter_grad(loss))(dequantized(small))
    for ours, theirs in zip(found.layers, expected.layers, strict=True):
        assert_nmse(ours.bias, theirs.bias, LIMIT["highest"])


def test_orbax_round_trip(nnx_decoder, tmp_path):
    def make(model):
        return {
            "state": nnx.state(jg.quantize_tree(model, "Q4_0")),
            "scaled": random_weights("Q4_K", (2, 3, 256), rms=0.1),
        }

    saved, device = make(nnx_decoder), jax.device_put(0).sharding
    shapes = jax.eval_shape(make, nnx_decoder)
    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device), shapes)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "model", target)
    assert jax.tree.structure(restored) == jax.tree.structure(saved)
    jax.tree.map(assert_array_equal, restored, saved)
    assert restored["scaled"].qtype == jg.QType.Q4_K
    run = jax.jit(jg.quantized(lambda state: nnx.merge(nnx.graphdef(nnx_decoder), state)(TOKENS)))
    assert_array_equal(run(restored["state"]), run(saved["state"]))


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/flax_model.py"))
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(0.15, rel=0.3)
