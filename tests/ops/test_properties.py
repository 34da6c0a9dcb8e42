"""Operations on shapes, formats, types and keywords that are drawn at random, against float64."""

import random

import jax
import ml_dtypes
import numpy as np
import pytest
from cases import ALL_TYPES, CACHE_TYPES, normal, uneven_ids
from limits import ATTENTION_LIMIT, GLU_LIMIT, LIMIT

import jaxggml as jg
from jaxggml.testing import assert_nmse, random_weights, reference

seeds = pytest.mark.parametrize("seed", range(16))


class Draws(random.Random):
    def size(self, least, most):
        """Small sizes are as likely as large ones."""
        return round(least * (most / least) ** self.random())

    def columns(self, qtype, most):
        block = jg.QType(qtype).block_size
        return block * self.size(max(1, 32 // block), most // block)

    def floats(self, *shape):
        dtype = self.choice([np.float32, np.float16, ml_dtypes.bfloat16])
        return normal(shape, self.getrandbits(32), dtype)

    def weights(self, qtype, *shape):
        return random_weights(qtype, shape, seed=self.getrandbits(32), rms=shape[-1] ** -0.5)

    def epilogue(self, shape):
        keywords = {"bias": self.floats(*shape[:-1])} if self.random() < 0.5 else {}
        fitting = [t for t in ALL_TYPES if shape[-1] % jg.QType(t).block_size == 0]
        if self.random() < 0.4:
            keywords["gate"] = self.weights(self.choice(fitting), *shape)
            keywords["glu"] = self.choice(["swiglu", "geglu", "reglu"])
        return keywords


def check_product(name, draws, operands, keywords):
    precision = draws.choice([None, None, "highest"])
    y = getattr(jg, name)(
        *operands, **keywords, precision=precision, preferred_element_type=np.float32
    )
    limits = GLU_LIMIT if "gate" in keywords else LIMIT
    assert_nmse(y, getattr(reference, name)(*operands, **keywords), limits[precision])


@seeds
def test_mul_mat(native, seed):
    draws = Draws(seed)
    qtype, batch = draws.choice(ALL_TYPES), draws.choice([(), (), (2,), (1, 3)])
    shape = (*batch, draws.size(40, 300), draws.columns(qtype, 2048))
    x = draws.floats(*(n * draws.choice([1, 2]) for n in batch), draws.size(1, 200), shape[-1])
    check_product("mul_mat", draws, (draws.weights(qtype, *shape), x), draws.epilogue(shape))


@seeds
def test_mul_mat_id(native, seed):
    draws = Draws(1000 + seed)
    qtype, tokens, used = draws.choice(ALL_TYPES), draws.size(2, 100), draws.size(1, 6)
    shape = (draws.size(1, 12), draws.size(40, 150), draws.columns(qtype, 1024))
    x = draws.floats(tokens, *draws.choice([(), (1,), (used,)]), shape[-1])
    operands = draws.weights(qtype, *shape), x, uneven_ids((tokens, used), shape[0])
    check_product("mul_mat_id", draws, operands, draws.epilogue(shape))


@seeds
def test_get_rows(native, seed):
    draws = Draws(2000 + seed)
    qtype, rows = draws.choice(ALL_TYPES), draws.size(1, 100)
    w = random_weights(qtype, (rows, draws.columns(qtype, 4096)), seed=seed)
    ids = np.array([draws.randint(-1, rows) for _ in range(draws.size(1, 70))])
    table = np.pad(reference.dequantize(w), ((0, 1), (0, 0)))  # Both -1 and `rows` find zeros.
    np.testing.assert_array_equal(jg.get_rows(w, ids), table[ids].astype(np.float32))


@seeds
def test_flash_attn(native, seed):
    draws = Draws(3000 + seed)
    batch, tokens, kv_heads = draws.size(1, 3), draws.size(1, 90), draws.size(1, 3)
    capacity, columns = tokens + draws.size(1, 600), draws.choice([32, 64, 96, 128, 256])
    q = normal((batch, tokens, kv_heads * draws.size(1, 7), columns), seed)
    k, v = (
        random_weights(
            draws.choice(CACHE_TYPES), (batch, capacity, kv_heads, columns), seed=i, rms=1
        )
        for i in (2 * seed, 2 * seed + 1)
    )
    offsets = np.array([draws.randint(0, capacity - tokens) for _ in range(batch)])
    choices = {
        "is_causal": True,
        "local_window_size": (draws.size(1, 200), draws.randint(0, 3)),
        "softcap": 5.0,
        "sinks": normal(q.shape[2], 5),
        "mask": normal((tokens, capacity), 6) > -1,
    }
    keywords = dict(draws.sample(list(choices.items()), draws.randint(0, 3)), q_offset=offsets)
    precision = draws.choice([None, None, "highest"])
    y = jax.jit(lambda *qkv: jg.flash_attn(*qkv, **keywords, precision=precision))(q, k, v)
    assert_nmse(y, reference.flash_attn(q, k, v, **keywords), ATTENTION_LIMIT[precision])
