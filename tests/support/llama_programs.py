"""Running llama.cpp's programs as a reference."""

import shutil
import subprocess

import numpy as np
import pytest

from jaxggml import open_gguf


def call(program, *arguments):
    """Standard output and standard error. Skips the test unless the program is on PATH."""
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    result = subprocess.run(
        [program, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout, result.stderr


def llama_cpp_logits(path, text, *more):
    """The text's tokens and the logits after each, with the cache and attention in float32."""
    results = path.with_stem("results")
    options = "-c 1024 -t 1 -ctk f32 -ctv f32 -fa off -ngl 0"
    call("llama-results", "-m", path, "-p", text, "-o", results, *options.split(), *more)
    file = open_gguf(results)
    tokens = np.asarray(file["tokens"])
    return tokens, np.asarray(file["logits"]).reshape(len(tokens), -1)
