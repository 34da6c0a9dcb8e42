"""What the tests of `fuse` share: operands, and a look at the calls that a function makes."""

import re

import jax
from cases import expert_matrices, normal

import jaxggml as jg

# These reach CUDA's matvec, small-batch and wide tiled kernels and, without wgmma, XLA's GEMM.
TOKENS = [1, 3, 16, 17, 40, 200, 300]


def lowered(function, *args):
    return jax.jit(function).lower(*args).as_text()


def calls_of(function, *args):
    """Each native call as its steps, joined by spaces. The lowered program must have as many."""
    calls = [" ".join(call.steps) for call in jg.explain(function, *args).calls]
    assert len(calls) == count_calls(lowered(function, *args))
    return calls


def count_calls(text, function="main"):
    """JAX lowers equal equations to one function, which then counts once for each use."""
    body = re.search(rf"func.func \w+ @{function}\(.*?\n  }}", text, re.DOTALL)[0]
    inner = re.findall(r"(?<!custom_)call @(\w+)", body)
    return body.count("custom_call @jaxggml_") + sum(count_calls(text, name) for name in inner)


def run_fused(function, *args):
    """The fused function's results, and its calls."""
    fused = jg.fuse(function)
    return fused(*args), calls_of(fused, *args)


def on_cuda(backend):
    return backend.startswith("cuda")


def may_use_gemm(backend, tokens):
    """Whether `mul_mat` may be left to XLA, which nothing merges into."""
    return on_cuda(backend) and tokens > 256


def gains(columns, seed=2, dtype="float32"):
    return (1 + normal(columns, seed) / 4).astype(dtype)


def experts(count, width, hidden, shared=False, seed=0):
    """Keywords for `moe`, all in Q8_0, and each one's values."""
    names = ["gate", "up", "down"]
    names += [f"shared_{name}" for name in names if shared]
    return expert_matrices(count, width, hidden, seed, **dict.fromkeys(names, "Q8_0"))
