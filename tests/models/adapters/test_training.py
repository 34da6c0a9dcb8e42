"""The loss, its gradients for adapters, and the memory and tracing that those take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from adapter_cases import random_adapters, random_pair, with_sums
from cases import on_each_platform, quick_jit
from limits import LIMIT_FOR, MODEL_LIMIT
from tiny_llama import random_granite, random_model, reference_logits, write_model

import jaxggml as jg
from jaxggml import models
from jaxggml.models import _loss, layers
from jaxggml.testing import assert_nmse

TOKENS, TARGETS = np.random.default_rng(1).integers(0, 256, (2, 2, 7))


def reference_losses(tensors, metadata):
    logits = np.array([reference_logits(tensors, metadata, row) for row in TOKENS])
    chosen = np.take_along_axis(logits, TARGETS[..., None], -1)[..., 0]
    return np.log(np.exp(logits).sum(-1)) - chosen


@pytest.fixture
def granite(tmp_path, monkeypatch):
    """The model, its tensors and its metadata. The loss takes its 14 tokens in uneven chunks."""
    monkeypatch.setattr(_loss, "_CHUNK_TOKENS", 5)
    tensors, metadata = random_granite(shared=32)
    metadata["granitemoe.final_logit_softcapping"] = 3.0
    stored = write_model(tmp_path / "model.gguf", tensors, metadata, ["Q8_0", "Q5_1"])
    return models.load(tmp_path / "model.gguf", precision="highest")[0], stored, metadata


def test_each_tokens_loss(granite):
    model, *file = granite
    loss = quick_jit(lambda model, targets, n: model.cross_entropy(TOKENS, targets, lengths=n))
    expected, targets = reference_losses(*file), TARGETS.copy()
    targets[0, :2], expected[0, :2], expected[1, 4:] = (-100, -1), 0, 0
    actual = loss(model, targets, np.array([7, 4]))
    assert_nmse(actual, expected, MODEL_LIMIT["highest"])
    assert np.array_equal(actual == 0, expected == 0)

    targets[0, 3] = model.config.vocabulary
    is_nan = np.isnan(loss(model, targets, np.array([7, -1])))
    assert is_nan.tolist() == [[i == 3 for i in range(7)], [True] * 7]
    with pytest.raises(ValueError, match=r"targets must have the tokens' shape \(2, 7\)"):
        model.cross_entropy(TOKENS, TARGETS[:, 1:])


@on_each_platform()
@pytest.mark.parametrize(("remat", "pattern"), [(True, r"blk\.0\."), (False, r"1\.ffn_up_exps")])
def test_gradients_match_finite_differences(backend, granite, remat, pattern):
    model, stored, metadata = granite
    adapters = random_adapters(model, pattern)

    def loss(adapters, model):
        return model.with_adapters(adapters).cross_entropy(TOKENS, TARGETS, remat=remat).sum()

    def slope(name, direction, step=1e-6):
        def at(side):
            moved = [
                x + side * d.astype(float) for x, d in zip(adapters[name], direction, strict=True)
            ]
            return reference_losses(with_sums(stored, adapters | {name: moved}), metadata).sum()

        return (at(step) - at(-step)) / (2 * step)

    grads, actual, expected = quick_jit(jax.grad(loss))(adapters, model), [], []
    for name, (down, up) in grads.items():
        direction = random_pair(f"towards {name}", model.adapter_shapes()[name])
        actual.append(np.vdot(down, direction[0]) + np.vdot(up, direction[1]))
        expected.append(slope(name, direction))
    assert_nmse(np.array(actual), expected, LIMIT_FOR["finite differences of a loss"])


@on_each_platform()
def test_gradients_in_bfloat16_are_near_the_exact_ones(backend, tmp_path):
    tensors, metadata = random_granite(shared=32)
    metadata["granitemoe.expert_used_count"] = 6  # All, so that rounding cannot change the choice.
    write_model(path := tmp_path / "model.gguf", tensors, metadata, ["Q8_0"])
    tokens = np.random.default_rng(2).integers(0, 256, (2, 150))

    def grads(**options):
        model, _ = models.load(path, **options)
        slopes = jax.grad(lambda own, model: own_loss(model.with_adapters(own), tokens).mean())
        own = quick_jit(slopes)(random_adapters(model, r"1\.ffn_(up|down)_", rank=16), model)
        return jax.tree.leaves(own)

    for rounded, exact in zip(grads(dtype="bfloat16"), grads(precision="highest"), strict=True):
        assert rounded.dtype == np.float32
        assert_nmse(rounded, exact, LIMIT_FOR["a model's gradients in bfloat16"])


def test_the_gradient_of_an_output_matrix_in_floats(granite):
    model, name = granite[0], "token_embd.weight"  # It is also the output matrix.

    def chunked(w):
        return model.with_weights({name: w}).cross_entropy(TOKENS, TARGETS).sum()

    def whole(w):
        logits = model.with_weights({name: w})(TOKENS, all_logits=True)[0]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), TARGETS[..., None], -1).sum()

    w = jg.dequantize(model.weights[name])
    assert_nmse(*(quick_jit(jax.grad(f))(w) for f in (chunked, whole)), MODEL_LIMIT["highest"])


def resized(folder, count, vocabulary=None, make=random_model):
    """A model with so many copies of one layer."""
    tensors, metadata = make()
    own = {n.removeprefix("blk.0."): w for n, w in tensors.items() if n.startswith("blk.0.")}
    tensors |= {f"blk.{i}.{name}": w for i in range(count) for name, w in own.items()}
    key = f"{metadata['general.architecture']}.{{}}".format
    metadata[key("block_count")] = count
    if vocabulary:
        metadata |= {"tokenizer.ggml.model": "none", key("vocab_size"): vocabulary}
        tensors["token_embd.weight"] = np.ones((vocabulary, 64), np.float32)
    write_model(folder / "model.gguf", tensors, metadata, ["Q8_0"])
    return models.load(folder / "model.gguf")[0]


def lowered_step(model, tokens, pattern):
    def total(adapters, model, tokens):
        return own_loss(model.with_adapters(adapters), tokens).sum()

    step = quick_jit(jax.value_and_grad(total))
    return step.lower(random_adapters(model, pattern), model, np.zeros((1, tokens), np.int32))


def own_loss(model, tokens):
    return model.cross_entropy(tokens, tokens, remat=True)


def test_the_loss_never_holds_all_the_logits(tmp_path):
    model, tokens = resized(tmp_path, 2, vocabulary := 32_768), 32_768
    memory = lowered_step(model, tokens, "1.ffn_up").compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.25 * (4 * tokens * vocabulary)


@pytest.mark.parametrize(
    "loss",
    [own_loss, lambda model, tokens: model(tokens, remat=True)[0]],
    ids=["cross_entropy", "call"],
)
def test_with_remat_a_layer_keeps_only_its_input(tmp_path, loss):
    tokens = np.zeros((1, 1001), np.int32)  # No other axis has this size.

    def kept_floats(count):
        model = resized(tmp_path, count)

        def backward_pass(adapters):
            return jax.vjp(lambda own: loss(model.with_adapters(own), tokens), adapters)[1]

        kept = jax.tree.leaves(jax.eval_shape(backward_pass, random_adapters(model, "ffn_up")))
        return sum(x.size for x in kept if tokens.size in x.shape) / tokens.size

    # The residual stream, and the empty keys and values that the layer fills.
    assert kept_floats(4) - kept_floats(3) == 64 + 2 * 32


def test_layers_that_are_alike_are_traced_and_lowered_once(tmp_path, monkeypatch):
    calls, call = [], layers.Experts.__call__
    monkeypatch.setattr(layers.Experts, "__call__", lambda *all: calls.append(1) or call(*all))
    kernels = [
        lowered_step(resized(tmp_path, count, make=random_granite), 16, "up_exps")
        .as_text()
        .count("stablehlo.custom_call")
        for count in (3, 12)
    ]
    # In each model, the first layer differs: it computes RoPE's angles for all.
    assert (len(calls), kernels[0]) == (4, kernels[1])
