"""Looking into a model and changing it: its weights, routing, inputs, cache and architecture."""

import functools
import json
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from limits import LIMIT_FOR
from meshes import cpu_mesh
from model_cases import forward, nmse
from numpy.testing import assert_array_equal
from tiny_llama import random_granite, random_model, reference_logits, write_model
from variants import COLUMNS, TOKENS, VARIANTS, expected_logits, write_checkpoint

import jaxggml as jg
from jaxggml import models
from jaxggml.models import _registry, layers
from jaxggml.models._architectures import olmoe
from jaxggml.testing import assert_nmse, reference

PROMPT = TOKENS[None, :12]
SAME = 1e-10


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """Its path, the values of its tensors, and its metadata. It has six experts."""
    path, (tensors, metadata) = tmp_path_factory.mktemp("granite") / "model.gguf", random_granite()
    return path, write_model(path, tensors, metadata, ["Q8_0"]), metadata


def load(path, **options):
    return models.load(path, precision="highest", **options)[0]


def logits_of(model):
    return np.asarray(model(PROMPT, all_logits=True)[0][0])


anywhere = pytest.mark.parametrize("axes", [{}, {"expert_axis": "a"}], ids=["one device", "a mesh"])


def placed(path, axes):
    return load(path, **axes, **({"mesh": cpu_mesh()} if axes else {}))


def test_a_call_without_a_cache_stores_nothing(granite):
    path, stored, metadata = granite
    logits, cache = load(path)(PROMPT, all_logits=True)
    assert cache is None
    assert_nmse(logits[0], reference_logits(stored, metadata, PROMPT[0]), SAME)


def test_overrides_change_and_remove_keys(granite):
    path, stored, metadata = granite
    changes = {"granitemoe.expert_used_count": 1, "granitemoe.rope.freq_base": 77.0}
    model = load(path, overrides=changes | {"granitemoe.residual_scale": None})
    expected = reference_logits(
        stored, metadata | changes | {"granitemoe.residual_scale": 1}, PROMPT[0]
    )
    assert model.config.experts_used == 1
    assert_nmse(logits_of(model), expected, SAME)
    for key, message in [("expert_used_count", "begin with"), ("granitemoe.expert_usd", "no use")]:
        with pytest.raises(ValueError, match=message):
            load(path, overrides={key: 1})


@anywhere
def test_pruned_experts_run_and_are_saved(granite, tmp_path, axes):
    path, stored, metadata = granite
    model, kept = placed(path, axes), np.array([5, 0, 2, 3])
    names = [name for name in model.weights if "_exps" in name or "gate_inp" in name]
    on_host = jax.tree.map(np.asarray, model.weights)
    pruned = model.with_weights({name: on_host[name][kept] for name in names})
    fewer = stored | {name: stored[name][kept] for name in names}
    expected = reference_logits(fewer, metadata | {"granitemoe.expert_count": 4}, PROMPT[0])
    assert (model.config.experts, pruned.config.experts) == (6, 4)
    assert pruned.weights[names[0]].data.sharding == model.weights[names[0]].data.sharding
    assert_nmse(logits_of(pruned), expected, SAME)
    pruned.save(tmp_path / "pruned.gguf")
    again, tokenizer = models.load(tmp_path / "pruned.gguf", precision="highest")
    assert_nmse(logits_of(again), expected, SAME)
    assert tokenizer.decode(tokenizer.encode("hi")) == "hi"


@anywhere
def test_weights_are_replaced_under_jit_and_grad(granite, axes):
    model = placed(granite[0], axes)

    def total(factor, model):
        gain = factor * model.weights["output_norm.weight"]
        return model.with_weights({"output_norm.weight": gain})(PROMPT)[0].sum()

    with jax.set_mesh(cpu_mesh() if axes else None):
        value, slope = jax.jit(jax.value_and_grad(total))(3.0, model)
    np.testing.assert_allclose([value, 3 * slope], 3 * logits_of(model)[-1].sum(), rtol=1e-4)


def test_a_layer_is_removed_with_an_override(granite):
    path, stored, metadata = granite
    model, fewer = load(path), {"granitemoe.block_count": 1}
    last = dict.fromkeys(name for name in model.weights if name.startswith("blk.1."))
    expected = reference_logits(stored, metadata | fewer, PROMPT[0])
    assert_nmse(logits_of(model.with_weights(last, overrides=fewer)), expected, SAME)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"output_norm.weight": np.ones(3)}, r"has shape \(3,\), but the metadata implies \(64,\)"),
        ({"output_norm.weight": np.ones(64, int)}, "must hold floats"),
        ({"output_norm.weight": None}, "no tensor output_norm.weight"),
        ({"output_nrom.weight": np.ones(64)}, "no use for the tensor output_nrom.weight"),
        ({"output_nrom.weight": None}, "no tensor output_nrom.weight to remove"),
        ({"blk.0.ffn_gate_inp.weight": np.ones((4, 64))}, r"shape \(6, 96, 64\), but"),
    ],
)
def test_weights_that_do_not_fit_are_named(granite, weights, message):
    with pytest.raises(ValueError, match=message):
        load(granite[0]).with_weights(weights)


def test_saving_refuses_to_lose_anything(granite, tmp_path):
    model = load(granite[0])
    adapted = model.with_adapters({"blk.0.attn_q": (np.ones((1, 64)), np.ones((64, 1)))})
    for own, lost in [(adapted, "adapters"), (model.with_router(print), "router")]:
        with pytest.raises(ValueError, match=f"cannot hold this one's {lost}"):
            own.save(tmp_path / "model.gguf")


@anywhere
def test_captured_values_are_those_that_the_model_uses(granite, axes):
    path, stored, metadata = granite
    names = ["hidden", "router_logits", "expert_ids", "expert_weights"]

    @jax.jit
    def run(model, cache):
        return model(PROMPT, cache, lengths=[9], all_logits=True, capture=names)

    model = placed(path, axes)
    logits, _, seen = jax.device_get(run(model, model.cache(1, 12)))
    assert {name: list(seen[name]) for name in seen} == {name: [0, 1] for name in names}
    normed = reference.rms_norm(
        seen["hidden"][1][0, :9],
        stored["output_norm.weight"],
        metadata["granitemoe.attention.layer_norm_rms_epsilon"],
    )
    head = stored.get("output.weight", stored["token_embd.weight"])
    assert_nmse(logits[0, :9], normed @ head.T / metadata["granitemoe.logit_scale"], SAME)
    weights, ids = reference.route(seen["router_logits"][1][0, :9], model.config.experts_used)
    assert_array_equal(seen["expert_ids"][1][0, :9], ids)
    assert_array_equal(seen["expert_ids"][1][0, 9:], -1)
    assert_nmse(seen["expert_weights"][1][0, :9], weights, SAME)


def test_capturing_leaves_gradients_and_dense_layers_alone(path_of):
    model, _ = models.load(path_of("glm-flash"))

    def loss(embeddings):
        _, _, seen = model(
            None, model.cache(1, 12), embeddings=embeddings, capture=["expert_ids", "router_logits"]
        )
        return seen["router_logits"][1].sum(), seen["expert_ids"]

    slope, ids = jax.grad(loss, has_aux=True)(jnp.sin(jnp.arange(12 * 64.0)).reshape(1, 12, 64))
    assert list(ids) == [1] and np.isfinite(slope).all() and slope.any()


@anywhere
def test_a_router_of_ones_own_generates(granite, axes):
    path, stored, metadata = granite

    def one_in_the_last_layer(logits, layer, default):
        return jg.route(logits, 1) if layer == 1 else default(logits)

    model = placed(path, axes)
    changed = model.with_router(one_in_the_last_layer)
    _, _, seen = changed(PROMPT, capture="expert_ids")
    assert [ids.shape[-1] for ids in seen["expert_ids"].values()] == [model.config.experts_used, 1]
    assert jax.tree.structure(changed.with_router(None)) == jax.tree.structure(model)

    single = model.with_router(lambda logits, *_: jg.route(logits, 1))
    (reply,) = models.generate(single, PROMPT.tolist(), max_tokens=4)
    text = np.concatenate([PROMPT[0], reply])
    expected = reference_logits(stored, metadata | {"granitemoe.expert_used_count": 1}, text)
    assert reply == expected[11:-1].argmax(-1).tolist()


def test_embeddings_take_the_place_of_the_tokens_rows(granite, path_of):
    model = load(granite[0])
    rows = jg.get_rows(model.weights["token_embd.weight"], PROMPT)
    assert_nmse(model(None, embeddings=rows)[0], model(PROMPT)[0], SAME)
    assert nmse(model(PROMPT, embeddings=-rows)[0], model(PROMPT)[0]) > 0.1
    with pytest.raises(ValueError, match="layers read the tokens too"):
        load(path_of("gemma4-e"))(None, embeddings=rows)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"tokens": None}, ValueError, "needs tokens, embeddings or both"),
        ({"embeddings": np.ones((1, 12, 3))}, ValueError, r"embeddings must be \[1, 12, 64\]"),
        ({"embeddings": PROMPT}, TypeError, "embeddings must be floats"),
        ({"capture": ["logits"]}, ValueError, "cannot capture 'logits'"),
        ({"cache": 12}, TypeError, "cache must be a Cache or None"),
    ],
)
def test_bad_calls_are_named(granite, keywords, error, message):
    with pytest.raises(error, match=message):
        load(granite[0])(**{"tokens": PROMPT} | keywords)


def fed(model, *lengths, **options):
    tokens, cache = (
        np.tile(TOKENS[:300], (len(lengths), 1)),
        model.cache(len(lengths), 400, **options),
    )
    return forward(model, tokens, cache, np.array(lengths))[1]


def check_next(model, variant, cache, lengths):
    assert_array_equal(cache.lengths, lengths)
    logits, _ = forward(model, TOKENS[lengths][:, None], cache)
    expected = expected_logits(variant)[lengths]
    assert_nmse(np.asarray(logits)[:, COLUMNS], expected, LIMIT_FOR["transformers' logits"])


@pytest.mark.parametrize("variant", ["qwen35", "gemma4-e", "glm-flash"])
def test_take_forks_and_truncate_starts_again(path_of, variant):
    model = load(path_of(variant))
    cache = jax.jit(lambda cache: cache.take(jnp.array([1, 0, 1])))(fed(model, 300, 7))
    check_next(model, variant, cache, [7, 300, 7])
    check_next(model, variant, cache.truncate([7, 0, 0]), [7, 0, 0])


def test_a_window_goes_back_as_far_as_its_ring_reaches(path_of):
    model = load(path_of("gemma4-e"))  # Its ring has 256 positions, and its window 20.
    cache = fed(model, 300, 7).truncate([200, 3])
    check_next(model, "gemma4-e", cache.truncate([63, 1]), [63, 1])
    with pytest.raises(ValueError, match=r"from 200 tokens to 62: a windowed layer .* full=True"):
        cache.truncate([62, 1])
    check_next(model, "gemma4-e", fed(model, 300, 7, full=True).truncate(5), [5, 5])


def test_what_a_cache_cannot_do_is_an_error_or_under_jit_a_nan(path_of):
    model = load(path_of("qwen35"))
    cache = fed(model, 300, 7)
    for change, message in [
        (lambda own: own.truncate([300, 6]), "a recurrent state can only go back to 0"),
        (lambda own: own.truncate([300, 8]), "sequence 1 has 7 tokens, and cannot be cut to 8"),
        (lambda own: own.take([0, 2]), "has 2 sequences, and no row 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            change(cache)
        logits, _ = forward(model, np.zeros((2, 1), int), jax.jit(change)(cache))
        assert np.isnan(logits).any(-1).tolist() == [False, True]
    with pytest.raises(ValueError, match="another model's: layer 0 has Recurrent"):
        load(path_of("gemma4-e"))([[1], [2]], cache)


@pytest.mark.parametrize("variant", ["qwen35", "gemma4-e"])
def test_a_model_and_its_cache_export_and_checkpoint(path_of, tmp_path, variant):
    model = load(path_of(variant))
    cache, token = fed(model, 300, 7), TOKENS[[300, 7]][:, None]
    exported = jax.export.export(forward, disabled_checks=jg.export_checks())(model, token, cache)
    logits, after = jax.export.deserialize(exported.serialize()).call(
        load(path_of(variant)), token, cache
    )
    assert_array_equal(logits, forward(model, token, cache)[0])

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", {"model": model, "cache": after})
        checkpointer.wait_until_finished()
        blank = {"model": jax.tree.map(jnp.zeros_like, model), "cache": model.cache(2, 400)}
        restored = checkpointer.restore(tmp_path / "state", blank)
    check_next(restored["model"], variant, restored["cache"], [301, 8])


def test_a_registered_architecture_loads_and_generates(tmp_path, monkeypatch):
    monkeypatch.setitem(_registry.ARCHITECTURES, "twice", None)

    def build(source):
        """A Llama whose MLPs add twice as much, as a plain closure."""

        def layer(block):
            mlp = layers.Mlp.read(block)
            rope = functools.partial(layers.Rope.read, interleaved=True)
            attention = layers.Attention.read(block, rope=rope)
            return layers.Block(attention, lambda x, step: block.number("factor") * mlp(x, step))

        source.number("factor")
        return layers.Decoder.read(source, layer)

    tensors, metadata = random_model()
    own = {key.replace("llama.", "twice."): value for key, value in metadata.items()}
    own |= {"general.architecture": "twice", "twice.factor": 2.0}
    stored = write_model(tmp_path / "model.gguf", tensors, own)
    stored |= {name: 2 * w for name, w in stored.items() if "ffn_down" in name}
    models.register("twice", build)
    (reply,) = models.generate(load(tmp_path / "model.gguf"), PROMPT.tolist(), max_tokens=4)
    expected = reference_logits(stored, metadata, np.concatenate([PROMPT[0], reply]))
    assert reply == expected[11:-1].argmax(-1).tolist()
    assert_nmse(logits_of(load(tmp_path / "model.gguf")), expected[:12], SAME)


def test_a_registered_model_type_converts(path_of, tmp_path, monkeypatch):
    for table in (_registry.ARCHITECTURES, _registry.MODEL_TYPES):
        monkeypatch.setitem(table, "mine", None)
    models.register("mine", _registry.ARCHITECTURES["olmoe"], {"mine": olmoe.convert})
    write_checkpoint(tmp_path, "olmoe")
    (tmp_path / "config.json").write_text(json.dumps(VARIANTS["olmoe"] | {"model_type": "mine"}))
    monkeypatch.setattr("sys.argv", ["", "quantize", str(tmp_path), f"{tmp_path}/mine.gguf", "F32"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module("jaxggml", run_name="__main__")
    assert "mine.block_count" in jg.open_gguf(tmp_path / "mine.gguf").metadata
    assert_array_equal(logits_of(load(tmp_path / "mine.gguf")), logits_of(load(path_of("olmoe"))))
