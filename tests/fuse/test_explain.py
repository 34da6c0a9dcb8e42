"""`explain`'s table."""

import re

import jax
import jax.numpy as jnp
import pytest
from cases import normal, unit_weights
from meshes import on_cpu  # noqa: F401

import jaxggml as jg


def block(w, x, *, bias):
    h = jg.rms_norm(x)
    y = jnp.tanh(h @ w.T + bias) * (h @ w.T)
    return x + jnp.cumsum(y @ w.T, axis=1) @ w.T


def test_the_table_shows_each_step_and_what_ended_each_call():
    w, x = unit_weights("Q8_0", (32, 32))[0], jax.ShapeDtypeStruct((2, 32), jnp.float32)
    table = str(jg.explain(jg.fuse(block), w, x, bias=normal(32)))
    assert re.sub(r"at \S*test_explain.py:\d+\S* \(block\)", "at block", table).splitlines() == [
        "Call  Step               Result             How",
        "1     norm+mul_mat+bias  float32[1, 2, 32]",
        "      norm+mul_mat       float32[1, 2, 32]  in the same launch as the step above",
        "      elementwise        float32[2, 32]     tanh mul",
        "      mul_mat            float32[1, 2, 32]",
        "      Ended by cumsum to float32[2, 32], at block",
        "2     mul_mat+residual   float32[1, 2, 32]",
        "      Ended by the end of the function",
    ]


def test_what_fuse_has_spelled_out_keeps_its_place_in_the_users_code():
    def halved(x):
        return jg.rms_norm(jnp.split(jg.rms_norm(x), 2, -1)[0])

    first, _ = jg.explain(jg.fuse(halved), jax.ShapeDtypeStruct((4096, 64), jnp.float32)).calls
    assert re.match(r"slice .* at \S*test_explain.py", first.ended_by)


def test_an_unfused_function_has_a_call_for_each_operation():
    calls = jg.explain(
        block, unit_weights("Q8_0", (32, 32))[0], normal((2, 32)), bias=normal(32)
    ).calls
    assert [call.steps for call in calls] == [("rms_norm",)] + [("mul_mat",)] * 4
    assert all("unfused" in call.ended_by for call in calls)


def test_plain_jax_makes_no_calls():
    with jg.testing.plain_jax():
        assert str(jg.explain(jg.fuse(jg.rms_norm), normal(8))) == "No native calls"


def test_it_needs_a_function():
    with pytest.raises(TypeError, match="explain: needs a function, got 3"):
        jg.explain(3)
