"""Pages, ragged tokens and slots give the same results under `fuse` as outside it."""

import jax
import numpy as np
import pytest
from cases import normal, on_each_platform

import jaxggml as jg
from jaxggml.testing import assert_nmse


def layer(x, pool, history, state, starts, table, offsets, slots):
    places = {"page_table": table, "query_starts": starts}
    turn = {"cos": x[:, 0, :16], "sin": x[:, 1, :16]}
    q, keys, values = jg.rope_store(x, x, x, pool, pool, **turn, offset=offsets, **places)
    y = jg.flash_attn(q, keys, values, q_offset=offsets, is_causal=True, **places)
    rows = {"query_starts": starts, "slots": slots}
    mixed, history = jg.ssm_conv(y.reshape(-1, 64), normal((64, 3)), history, **rows)
    unit, gates = jg.rms_norm(jax.nn.silu(mixed).reshape(x.shape)) / 6, jax.nn.sigmoid(x[..., 0])
    return *jg.gated_delta_net(unit, unit, y, -gates, gates, state, **rows), history, keys


@on_each_platform()
@pytest.mark.parametrize("page", [8, 16])
def test_a_hybrid_layer(backend, page):
    floats = map(normal, [(9, 2, 32), (6, page, 2, 32), (4, 2, 64), (4, 2, 32, 32)])
    integers = map(np.int32, [[0, 1, 1, 8], [[4, 1], [-1, -1], [0, 5]], [11, 0, 3], [3, -1, 0]])
    operands = *floats, *integers
    for fused, plain in zip(jax.jit(jg.fuse(layer))(*operands), layer(*operands), strict=True):
        assert_nmse(fused, plain, 1e-4)
