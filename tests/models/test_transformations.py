"""A whole model's gradients and its export, against the NumPy decoder."""

import jax
import numpy as np
import pytest
from cases import normal, quick_jit
from limits import LIMIT, LIMIT_FOR, MODEL_LIMIT
from tiny_architectures import gpt_oss
from tiny_llama import random_model, reference_logits, write_model

from jaxggml import export_checks, models
from jaxggml.testing import assert_nmse

TOKENS = np.random.default_rng(1).integers(0, 256, 9)


def test_gradients_match_finite_differences(tmp_path):
    tensors, metadata = gpt_oss()
    stored = write_model(tmp_path / "model.gguf", tensors, metadata, ["Q8_0", "F32", "Q5_1"])
    model, _ = models.load(tmp_path / "model.gguf", precision="highest")
    weighing = normal((len(TOKENS), model.config.vocabulary))

    def loss(model, key_type=None):
        logits, _ = model(TOKENS[None], model.cache(1, 16, key_type=key_type), all_logits=True)
        return (weighing * logits[0]).sum()

    def slope(name, direction, step=1e-6):
        ends = ({name: stored[name] + side * direction.astype(float)} for side in (step, -step))
        ahead, behind = (reference_logits(stored | end, metadata, TOKENS) for end in ends)
        return (weighing * (ahead - behind)).sum() / (2 * step)

    grads = quick_jit(jax.grad(loss, allow_int=True))(model).weights
    biases = (f"{name}.bias" for name in ("attn_k", "attn_v", "ffn_gate_inp", "ffn_up_exps"))
    for name in ("attn_norm.weight", "attn_sinks.weight", *biases):
        grad = np.asarray(grads[f"blk.0.{name}"])
        directions = normal((3, *grad.shape), 2)
        expected = [slope(f"blk.0.{name}", direction) for direction in directions]
        assert_nmse(
            directions.reshape(3, -1) @ grad.ravel(), expected, LIMIT_FOR["finite differences"]
        )

    with pytest.raises(TypeError, match="F8_E4M3 have no derivative"):
        jax.eval_shape(jax.grad(lambda model: loss(model, "F8_E4M3"), allow_int=True), model)


def test_small_gradients_survive_the_default_cache(tmp_path):
    write_model(tmp_path / "model.gguf", *random_model(), ["Q8_0"])
    model, _ = models.load(tmp_path / "model.gguf")
    adapters = {f"blk.0.attn_{name}": (normal((2, 64)) / 8, normal((32, 2)) / 8) for name in "kv"}

    def loss(adapters, type_=None, calls=1):
        cache = model.cache(1, 32, key_type=type_, value_type=type_)
        for _ in range(calls):
            logits, cache = model.with_adapters(adapters)(TOKENS[None], cache, all_logits=True)
        return jax.nn.log_softmax(logits)[..., 0].sum() / 1e8  # As if of a mean over many tokens.

    half, whole = (quick_jit(jax.grad(lambda a, t=t: loss(a, t)))(adapters) for t in (None, "F32"))
    for ours, expected in zip(*map(jax.tree.leaves, (half, whole)), strict=True):
        assert_nmse(ours, expected, LIMIT["highest"])
    with pytest.raises(TypeError, match="from one call of the model to another through an F16"):
        jax.eval_shape(jax.grad(lambda adapters: loss(adapters, calls=2)), adapters)
    jax.eval_shape(jax.grad(lambda adapters: loss(adapters, "BF16", calls=2)), adapters)


def test_export_with_a_symbolic_batch(tmp_path):
    tensors, metadata = random_model()
    stored = write_model(tmp_path / "model.gguf", tensors, metadata, ["Q8_0"])
    model, _ = models.load(tmp_path / "model.gguf", precision="highest")
    inputs = np.int32([TOKENS, TOKENS[::-1]]), model.cache(2, 16)

    forward = jax.jit(lambda model, inputs: model(*inputs)[0])
    specs = jax.export.symbolic_args_specs(inputs, "batch, ...")
    exported = jax.export.export(forward, disabled_checks=export_checks())(model, specs)
    expected = [reference_logits(stored, metadata, row)[-1] for row in inputs[0]]
    assert_nmse(quick_jit(exported.call)(model, inputs), expected, MODEL_LIMIT["highest"])
