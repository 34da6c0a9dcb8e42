"""Meshes of CPU devices, and a look at the communication in a compiled program."""

import re

import jax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxggml as jg

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|collective-\w+|reduce-scatter)(?:-start)?\("
)


def cpu_mesh(shape=(2, 2), names=("a", "b"), **options):
    return jax.make_mesh(shape, names, devices=jax.devices("cpu"), **options)


@pytest.fixture(autouse=True)
def on_cpu():
    """Keeps a card out of the modules that import this."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def spec(text):
    """A word for each axis, with a letter for each of its mesh axes: "ab -" splits rows 4 ways."""
    return PartitionSpec(*(None if word == "-" else tuple(word) for word in text.split()))


def place(mesh, x, text=""):
    """A matrix's scales are left whole, for the operations to slice."""
    if isinstance(x, jg.QuantizedArray):
        leading = " ".join(text.split()[: x.ndim - 2])
        scale = None if x.scale is None else place(mesh, x.scale, leading)
        return jg.QuantizedArray(place(mesh, x.data, text), x.qtype, scale)
    return jax.device_put(x, NamedSharding(mesh, spec(text)))


def spec_of(x):
    """The inverse of `spec`."""
    array = x.data if isinstance(x, jg.QuantizedArray) else x
    return " ".join("".join(axes or "-") for axes in jax.typeof(array).sharding.spec)


def collectives(compiled):
    """For each kind, the types of its results on one device, such as "f32[4,8]"."""
    found = {}
    for types, kind in _COLLECTIVE.findall(compiled.as_text()):
        found.setdefault(kind, []).extend(re.findall(r"\w+\[[\d,]*\]", types))
    return found


def run(function, *args):
    """The jitted function's result, and its collectives."""
    compiled = jax.jit(function).lower(*args).compile()
    return compiled(*args), collectives(compiled)
