"""Running the `jaxggml` command inside the test's process."""

import contextlib
import io
import json
from unittest import mock

from jaxggml._cli import main


def invoke(*arguments, terminal=False):
    """The status, standard output and standard error, which can pass for a terminal."""
    out, err = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    err.isatty = lambda: terminal
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch("signal.signal"),
    ):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return status, out.detach().getvalue().decode(), err.getvalue()


def result(*arguments):
    """What the command gives with `--json`."""
    status, out, err = invoke(*arguments, "--json")
    assert (status, err) == (0, "")
    return json.loads(out)


def assert_fails(outcome, status, message):
    actual, out, err = outcome
    assert (actual, out, err.count("\n")) == (status, "", 1)
    assert err.startswith("jaxggml: error: ")
    assert message in err
