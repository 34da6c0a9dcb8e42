"""What the tests of `fuse` share: operands, and a look at the calls that a function makes."""

import json
import re
from itertools import islice

import jax
import numpy as np
import pytest
from cases import normal, unit_weights

import jaxggml as jg

# These reach CUDA's matvec, the thin kernel, the wide tiled one and, without wgmma, XLA's GEMM.
TOKENS = [1, 3, 8, 16, 40, 200, 300]

# For what no instruction set can change.
one_cpu_path = pytest.mark.parametrize(
    "native", ["cpu-baseline", "cuda-hopper", "cuda-ampere"], indirect=True
)


def lowered(function, *args):
    return jax.jit(function).lower(*args).as_text()


def sets_of_steps(attributes):
    """Which set of attributes each step has, from a sequence's `layouts`."""
    text = re.search(r"layouts = dense<(.*?)>", attributes)[1]
    is_hexadecimal = text.startswith('"0x')
    numbers = iter(
        np.frombuffer(bytes.fromhex(text[3:-1]), "<i8") if is_hexadecimal else json.loads(text)
    )
    for _ in range(next(numbers)):
        yield next(numbers)
        for _ in ("operands", "results"):
            for _ in range(next(numbers)):
                *_, rank = islice(numbers, 4)
                list(islice(numbers, rank))


def calls_in(text):
    """The native calls, in order. A sequence's steps are joined by spaces, and an operation that
    has taken in a norm or a residual is named as in "norm+mul_mat+residual".
    """

    def describe(name, attributes):
        return (
            "norm+" * ("gain_at" in attributes) + name + "+residual" * ("residual_at" in attributes)
        )

    found = []
    for name, rest in re.findall(r"custom_call @jaxggml_(\w+)\((.*)", text):
        sets = re.findall(r'"(\d+)" = \{([^}]*\bname = "(\w+)"[^}]*)', rest)
        steps = {int(i): describe(step, attributes) for i, attributes, step in sets}
        found.append(
            " ".join(map(steps.get, sets_of_steps(rest))) if sets else describe(name, rest)
        )
    return found


def run_fused(function, *args):
    """The fused function's results, and its calls."""
    fused = jg.fuse(function)
    return fused(*args), calls_in(lowered(fused, *args))


def on_cuda(backend):
    return backend.startswith("cuda")


def may_use_gemm(backend, tokens):
    """Whether `mul_mat` may be left to XLA, which nothing merges into."""
    return on_cuda(backend) and tokens > 256


def gains(columns, seed=2, dtype="float32"):
    return (1 + normal(columns, seed) / 4).astype(dtype)


def experts(count, width, hidden, shared=False, seed=0):
    """Keywords for `moe`, and each one's values."""
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    named = {name: (count, *shape) for name, shape in shapes.items()}
    named |= {f"shared_{name}": shape for name, shape in shapes.items() if shared}
    made = {name: unit_weights("Q8_0", s, seed + i) for i, (name, s) in enumerate(named.items())}
    return {name: w for name, (w, _) in made.items()}, {name: v for name, (_, v) in made.items()}
