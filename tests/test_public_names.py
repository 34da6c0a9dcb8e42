"""Each name without an underscore is a promise, so it must be meant, and be in the manual."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from tiny_llama import random_model, write_model

import jaxggml as jg
from jaxggml import models, testing
from jaxggml.testing import reference

MODULES = [jg, models, models.layers, testing, reference]
PAGES = (Path(__file__).parent.parent / "docs").glob("*.md")
CODE_IN_THE_MANUAL = {
    word
    for page in PAGES
    for _, code in re.findall(r"(`+)(.+?)\1", page.read_text("utf-8"), re.DOTALL)
    for word in re.findall(r"\w+", code)
}


def public(names):
    return {name for name in names if not name.startswith("_")}


def parameters(function):
    is_function = inspect.isroutine(function)
    return set(inspect.signature(function).parameters) if is_function else set()


@pytest.mark.parametrize("module", MODULES)
def test_a_module_shows_only_what_it_exports(module):
    inner = (found.name for found in pkgutil.iter_modules(getattr(module, "__path__", [])))
    unlisted = public([*vars(module), *inner]) - {*module.__all__}
    assert unlisted == ({"testing"} if module is jg else set())


@pytest.mark.parametrize("module", MODULES)
def test_the_manual_has_every_name_and_keyword(module):
    keywords = (parameters(getattr(module, name)) for name in module.__all__)
    assert set(module.__all__).union(*keywords) - CODE_IN_THE_MANUAL == set()


@pytest.mark.parametrize(
    "kind", [models.Conversion, *filter(inspect.isclass, vars(models.layers).values())]
)
def test_the_manual_has_every_member_of_a_layer(kind):
    members = public([*dir(kind), *inspect.get_annotations(kind)]) - {"count", "index"}
    keywords = (parameters(getattr(kind, name, None)) for name in members)
    assert members.union(*keywords) - {"self"} - CODE_IN_THE_MANUAL == set()


def test_objects_show_only_their_documented_members(tmp_path):
    write_model(tmp_path / "model.gguf", *random_model(), ["Q8_0"])
    file, (model, tokenizer) = (f(tmp_path / "model.gguf") for f in (jg.open_gguf, models.load))
    w, cache = file["blk.0.attn_q.weight"], model.cache(1, 1)
    kernel = jg.QuantizedKernel(w, w.shape[1:], w.shape[:1])
    sizes = "layers width vocabulary context_length heads kv_heads head_size experts experts_used"
    counts = "fed_tokens reused_tokens proposed_tokens accepted_tokens"
    training = "adapter_shapes with_adapters merge_adapters cross_entropy"
    for value, names in [
        (w, "data scale qtype shape ndim nbytes transposed T mT dequantize"),
        (w.qtype, "block_size block_bytes is_quantized row_bytes"),
        (kernel, "matrix shape ndim dequantize"),
        (file, "metadata"),
        (explanation := jg.explain(jg.rms_norm, cache.layers[0].keys), "calls"),
        (explanation.calls[0], "steps ended_by"),
        (model, f"config cache weights with_weights save with_router {training}"),
        (model.config, f"{sizes} precision cache_type"),
        (cache, "layers lengths capacity take truncate"),
        (cache.layers[0], "keys values capacity truncated"),
        (engine := models.Engine(model), "generate add step cancel unfinished stats"),
        (engine.add([1]), "tokens text logprobs top_logprobs finish_reason error id"),
        (engine.stats, f"{counts} preemptions used_pages acceptance_rate"),
        (tokenizer, "encode encode_chat decode decode_stream end_ids chat_template"),
    ]:
        members = public(dir(value)) - {*dir(type(value).__base__), *jg.QType.__members__}
        assert members - {"name", "value"} == set(names.split())  # Every enum has those two.
        keywords = (parameters(getattr(value, name)) for name in names.split())
        assert members.union(*keywords) - {"name", "value"} <= CODE_IN_THE_MANUAL
