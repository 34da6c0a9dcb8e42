"""Experts normalize their own activations, whichever kernel takes them."""

import ml_dtypes
import numpy as np
import pytest
from cases import assert_rows, normal, uneven_ids, unit_weights
from fusion import gains
from limits import GLU_LIMIT, LIMIT

import jaxggml as jg
from jaxggml.testing import reference

# With 4 ids a token, these go to the small-batch kernel, the narrow and the wide one. The last has
# so many tokens that a warp packs all of one.
batches = pytest.mark.parametrize(
    ("tokens", "experts"), [(100, 100), (100, 24), (300, 6), (4100, 3)]
)


def rows_of_many_sizes(shape, dtype):
    sizes = 2.0 ** (np.arange(np.prod(shape[:-1])) % 7 - 3)
    return (normal(shape) * sizes.reshape(*shape[:-1], 1)).astype(dtype)


@batches
@pytest.mark.parametrize(
    ("qtype", "k", "rows_per_token", "dtype"),
    [
        ("Q4_K", 1280, 1, np.float32),
        ("Q8_0", 96, 4, ml_dtypes.bfloat16),
        ("F16", 131, 1, np.float16),
        ("BF16", 1030, 1, np.float32),
    ],
)
def test_edge_mul_mat_id(cuda, qtype, k, rows_per_token, dtype, tokens, experts):
    w, values = unit_weights(qtype, (experts, 24, k))
    x, ids = (
        rows_of_many_sizes((tokens, rows_per_token, k), dtype),
        uneven_ids((tokens, 4), experts),
    )
    gain = gains(k).astype(dtype)
    layer = jg.fuse(lambda w, x, gain, ids: jg.mul_mat_id(w, jg.rms_norm(x, gain), ids))
    (call,) = jg.explain(layer, w, x, gain, ids).calls
    assert call.steps == ("norm+mul_mat_id",)
    expected = reference.mul_mat_id(values, reference.rms_norm(x, gain), ids)
    assert_rows(layer(w, x, gain, ids), expected, LIMIT[None])


@batches
@pytest.mark.parametrize("gate_type", ["Q5_0", "Q8_0", None])
def test_edge_moe(cuda, gate_type, tokens, experts):
    types = {"up": "Q5_0", "down": "Q8_0"} | ({"gate": gate_type} if gate_type else {})
    made = {name: unit_weights(own, (experts, 96, 96), ord(name[0])) for name, own in types.items()}
    w, values = ({name: pair[i] for name, pair in made.items()} for i in range(2))
    x, gain = rows_of_many_sizes((tokens, 96), np.float32), gains(96)
    routing = normal((tokens, 4), 9), uneven_ids((tokens, 4), experts)
    layer = jg.fuse(lambda w, x, gain, routing: jg.moe(jg.rms_norm(x, gain), *routing, **w))
    (call,) = jg.explain(layer, w, x, gain, routing).calls
    assert [step.split("+")[:2] for step in call.steps] == [["norm", "moe"]]
    expected = reference.moe(reference.rms_norm(x, gain), *routing, **values)
    assert_rows(layer(w, x, gain, routing), expected, GLU_LIMIT[None])
