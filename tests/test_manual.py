"""The manual's signatures, links and first program agree with the code."""

import inspect
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from tiny_llama import CHATML, random_model, write_model

import jaxggml as jg
from jaxggml import models, testing

ROOT = next(folder for folder in Path(__file__).parents if (folder / "pyproject.toml").exists())
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def code_blocks(page, label):
    """The blocks whose opening fence is followed by exactly `label`."""
    return [code for found, code in CODE_BLOCK.findall(page.read_text("utf-8")) if found == label]


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def documented_signatures():
    """Pairs of a name and its parameters. Each starts a line of a `python signature` block."""
    blocks = (block for page in PAGES for block in code_blocks(page, "python signature"))
    entries = (entry for block in blocks for entry in re.split(r"\n+(?=\w)", block.strip()))
    return [(name, "(" + rest) for name, _, rest in (entry.partition("(") for entry in entries)]


SIGNATURES = documented_signatures()


def describe(function):
    """Each parameter's name, kind and default. Comparing `repr`s tells 0 from 0.0 and False."""
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, repr(p.default)) for p in parameters]


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("manual") / "model.gguf"
    tensors, metadata = random_model()
    metadata |= {"llama.rope.freq_base": 100_000.0, "tokenizer.chat_template": CHATML}
    write_model(path, tensors, metadata, ["Q8_0"])
    return path


@pytest.fixture(scope="module")
def names(model_path):
    """The names that the manual's signatures may use."""
    model, tokenizer = models.load(model_path)
    modules = {"jg": jg, "jnp": jnp, "testing": testing, "reference": testing.reference}
    objects = {"model": model, "tokenizer": tokenizer, "cache": model.cache(1, 1)}
    return modules | objects | {"layers": models.layers, "engine": models.Engine(model)}


@pytest.mark.parametrize(("name", "parameters"), SIGNATURES, ids=[name for name, _ in SIGNATURES])
def test_a_documented_signature_is_the_real_one(names, name, parameters):
    scope = dict(names)
    exec(f"def documented{parameters}: pass", scope)
    assert describe(scope["documented"]) == describe(eval(name, scope))


def test_every_public_function_has_a_documented_signature(names):
    owners = {"jg": jg, "jg.models": models, "layers": models.layers, "testing": testing}
    owners |= {name: names[name] for name in ("model", "tokenizer", "engine")}
    public = {
        f"{prefix}.{name}"
        for prefix, owner in owners.items()
        for name in dir(owner)
        if not name.startswith("_") and inspect.isroutine(inspect.unwrap(getattr(owner, name)))
    }
    assert public - {name for name, _ in SIGNATURES} == set()


def anchors(page):
    """The anchors that GitHub gives the headings. It numbers those that repeat."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    repeats = (slugs[:i].count(slug) for i, slug in enumerate(slugs))
    return {f"{slug}-{n}" if n else slug for slug, n in zip(slugs, repeats, strict=True)}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    without_code = re.sub(r"(`+).+?\1", "", prose(page), flags=re.DOTALL)
    links = re.findall(r"\]\(([^)\s]+)\)", without_code)
    assert [link for link in links if "://" not in link and not resolves(page, link)] == []


def test_the_first_page_computes_the_logits_of_the_built_in_model(model_path, monkeypatch):
    monkeypatch.chdir(model_path.parent)
    program = {}
    for block in code_blocks(ROOT / "docs" / "start.md", "python"):
        exec(block, program)

    # The last step's logits depend on what the prompt and every earlier step left in the cache.
    fed = (program["prompt"] + program["reply"])[: program["start"]]
    assert len(fed) > len(program["prompt"]) + 1
    model, _ = models.load(model_path, precision="highest")
    expected, _ = model(np.array([fed]), model.cache(1, len(fed)))
    testing.assert_nmse(program["logits"][:, -1], expected, 5e-3)
