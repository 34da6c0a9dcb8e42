"""moe where CUDA's tiled kernel takes both products, and the first writes the second's input."""

import jax
import ml_dtypes
import numpy as np
import pytest
from cases import assert_rows, expert_matrices, normal, uneven_ids
from limits import GLU_LIMIT

import jaxggml as jg
from jaxggml.testing import reference

# Tokens and experts for the narrow kernel and the wide one, with 4 ids a token.
NARROW, WIDE = (100, 24), (300, 6)


def experts_of(count, width, hidden, up_type, down_type):
    return expert_matrices(count, width, hidden, gate=up_type, up=up_type, down=down_type)


def leave_nans_in_scratch(x, scores, ids, experts):
    """Padding that is never cleared would mostly find zeros there, and pass."""
    keywords, _ = experts_of(experts, x.shape[1], 512, "Q8_0", "Q8_0")
    jg.moe(np.full_like(x, np.nan), scores, ids, **keywords).block_until_ready()


# Blocks, FP8 and wider floats each want their columns in another order.
@pytest.mark.parametrize(
    ("down_type", "hidden"),
    [("Q4_K", 768), ("Q5_0", 352), ("Q8_0", 32), ("F8_E4M3", 200), ("BF16", 130), ("F32", 7)],
)
@pytest.mark.parametrize("glu", ["swiglu", "reglu"])
@pytest.mark.parametrize(("tokens", "experts"), [NARROW, WIDE], ids=["narrow", "wide"])
def test_edge_every_order_of_columns(cuda, tokens, experts, glu, down_type, hidden):
    keywords, values = experts_of(experts, 96, hidden, "Q4_0", down_type)
    operands = normal((tokens, 96)), normal((tokens, 4), 9), uneven_ids((tokens, 4), experts)
    leave_nans_in_scratch(*operands, experts)
    y = jg.moe(*operands, **keywords, glu=glu)
    assert_rows(y, reference.moe(*operands, **values, glu=glu), GLU_LIMIT[None])


# With so few tiles, the product that has the long rows splits them.
@pytest.mark.parametrize(("width", "hidden"), [(32, 8192), (8192, 32)])
def test_edge_long_rows_on_either_side(cuda, width, hidden):
    keywords, values = experts_of(2, width, hidden, "Q8_0", "Q8_0")
    operands = normal((70, width)), normal((70, 2), 9), uneven_ids((70, 2), 2)
    assert_rows(jg.moe(*operands, **keywords), reference.moe(*operands, **values), GLU_LIMIT[None])


def test_more_tokens_than_the_scratch_holds(cuda):
    keywords, values = experts_of(5, 4096, 32, "Q8_0", "Q8_0")
    x = normal((100, 4096), dtype=ml_dtypes.bfloat16)
    operands = x, normal((100, 8), 9), uneven_ids((100, 8), 5)
    chosen = np.random.default_rng(0).integers(100, size=4501)
    y = jax.jit(jg.moe)(*(own[chosen] for own in operands), **keywords)
    assert_rows(y, reference.moe(*operands, **values)[chosen], GLU_LIMIT[None])
