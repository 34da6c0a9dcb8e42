"""Random operands for `flash_attn`, and the comparison with the reference."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from cases import normal
from kernel_paths import NATIVE, PLAIN
from limits import ATTENTION_LIMIT
from numpy.testing import assert_array_equal

import jaxggml as jg
from jaxggml.testing import assert_nmse, reference
from jaxggml.testing._blocks import FLOATS, decode, random_blocks


class Size(NamedTuple):
    sequences: int
    tokens: int
    capacity: int
    heads: int = 8
    kv_heads: int = 2
    columns: int = 64
    value_columns: int | None = None

    def __str__(self):
        return "x".join(str(n) for n in self if n is not None)

    @property
    def logits(self):
        return self.sequences, self.heads, self.tokens, self.capacity

    @property
    def keys(self):
        return self.sequences, self.capacity, self.kv_heads, self.columns

    @property
    def values(self):
        return *self.keys[:3], self.value_columns or self.columns

    @property
    def causal(self):
        """The keywords for causal queries at the end of the cache."""
        return {"is_causal": True, "q_offset": self.capacity - self.tokens}


# CUDA has one kernel for up to 64 rows (tokens times group) of a cache head, and one for more.
DECODE, PROMPT = Size(3, 2, 300), Size(3, 70, 300)
stages = pytest.mark.parametrize("size", [DECODE, PROMPT], ids=["decode", "prompt"])

# Plain JAX has one program for both, and is slow to compile.
stages_and_plain = pytest.mark.parametrize(
    ("backend", "size"),
    [pytest.param(name, DECODE, id=f"{name}-decode") for name in NATIVE]
    + [pytest.param(name, PROMPT, id=f"{name}-prompt") for name in NATIVE + PLAIN],
    indirect=["backend"],
)


class Cache(NamedTuple):
    array: Any
    values: Any


class Drawn:
    """The values `pool[ids]`, of which only the slices asked for are built."""

    def __init__(self, pool, ids):
        self.pool, self.ids, self.shape = pool, ids, ids.shape + pool.shape[1:]

    def __getitem__(self, key):
        return self.pool[self.ids[key]]


def cache(qtype, shape, seed=0):
    """A cache on the default device, whose values have a spread of about 1."""
    if qtype in FLOATS:
        values = normal(shape, seed + 100, FLOATS[qtype])
        return Cache(jnp.asarray(values), values)
    if qtype == "F8_E4M3":
        data = normal(shape, seed + 100, ml_dtypes.float8_e4m3fn).view(np.uint8)
    else:
        spread = decode(random_blocks(qtype, (8, 256)), qtype).std()
        data = random_blocks(qtype, shape, seed, gain=1 / spread)
    return Cache(jg.QuantizedArray(data, qtype), decode(data, qtype))


def large_cache(qtype, shape, seed=0):
    """Like `cache`, but each position is drawn from a small pool."""
    pool = cache(qtype, (1009, *shape[2:]), seed)
    ids = np.random.default_rng(seed).integers(0, 1009, shape[:2])
    return Cache(pool.array[ids], Drawn(pool.values, ids))


def operands(size, k_type="F16", v_type=None, make=cache):
    """Queries, keys and values, whose logits have a spread of about 1.5."""
    q = 1.5 * normal((size.sequences, size.tokens, size.heads, size.columns))
    return q, make(k_type, size.keys, 2), make(v_type or k_type, size.values, 3)


def random_mask(shape, share=0.7):
    return np.random.default_rng(8).random(shape) < share


def ragged(size):
    """Keywords for sequences of many lengths, of which the last is full and the second empty."""
    lengths = (size.capacity * np.random.default_rng(9).random(size.sequences) ** 2).astype(int)
    lengths[1:2], lengths[-1] = 0, size.capacity
    return {"is_causal": True, "q_offset": lengths - size.tokens, "key_value_seq_lengths": lengths}


def precisions(backend):
    """Only on a card does the precision choose other arithmetic."""
    return list(ATTENTION_LIMIT) if backend.startswith("cuda") else ["highest"]


def assert_rows(actual, expected, limit):
    """The NMSE, and that no single row is wrong, which it could hide. Zero rows must be exact."""
    actual = np.asarray(actual, np.float64)
    assert actual.shape == expected.shape
    energy, error = (expected**2).sum(-1), ((actual - expected) ** 2).sum(-1)
    assert_array_equal(actual[energy == 0], 0)
    if energy.any():
        assert_nmse(actual, expected, limit)
        wrong = np.argwhere(error > limit * (100 * energy + energy[energy > 0].mean()))
        assert not wrong.size, f"{len(wrong)} rows are wrong, from {wrong[0]} to {wrong[-1]}"


def check(backend, q, k, v, *, limit=None, residual=True, **keywords):
    """Compares `flash_attn` with the reference, at each precision."""
    expected, logsumexp = reference.flash_attn(
        q, k.values, v.values, return_residual=True, **keywords
    )
    keywords |= {"preferred_element_type": np.float32, "return_residual": residual}
    for precision in precisions(backend):
        result = jg.flash_attn(q, k.array, v.array, precision=precision, **keywords)
        assert_rows(
            result[0] if residual else result, expected, limit or ATTENTION_LIMIT[precision]
        )
        if residual:
            tolerance = 10 * (limit or ATTENTION_LIMIT[precision]) ** 0.5
            np.testing.assert_allclose(result[1], logsumexp, rtol=tolerance / 10, atol=tolerance)
