"""Running llama.cpp's programs as a reference."""

import shutil
import subprocess

import pytest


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
