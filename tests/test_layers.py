"""The package's modules import each other in one direction only, as docs/architecture.md says."""

import ast
import graphlib
from pathlib import Path

import jaxggml

PACKAGE = Path(jaxggml.__file__).parent
LAYERS = ["_core", "_ops", "_fuse", "_gguf", "_interop", "models", "_quantizer", "_cli"]


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def imports():
    """For each module, those that it imports anywhere, also for annotations or in a function."""
    paths, found = {name_of(path): path for path in PACKAGE.rglob("*.py")}, {}
    for name, path in paths.items():
        found[name] = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                found[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                found[name] |= {each if each in paths else node.module for each in inner}
        found[name] &= set(paths)
    return found


def test_there_is_no_import_circle():
    assert len(list(graphlib.TopologicalSorter(imports()).static_order())) > 100


def test_no_layer_imports_one_above_it():
    def level(name):
        return next(
            (i for i, layer in enumerate(LAYERS) if name.startswith(f"jaxggml.{layer}")), None
        )

    pairs = ((name, other) for name, others in imports().items() for other in others)
    known = [(a, b) for a, b in pairs if None not in (level(a), level(b))]
    assert [(a, b) for a, b in known if level(a) < level(b)] == []
