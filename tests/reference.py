"""References that share no code with jaxggml: the gguf package, NumPy and float64."""

import math

import gguf
import ml_dtypes
import numpy as np

# Values and bytes per block, for the formats that the gguf package lacks.
_EXTRA_SIZES = {"Q2_0": (64, 18), "F8_E4M3": (1, 1)}

# Where each format keeps its float16 scales.
_HALF_OFFSETS = {
    **dict.fromkeys(["Q1_0", "Q2_0", "Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)},
}

FORMATS = sorted([*_HALF_OFFSETS, "IQ1_M", "MXFP4", "NVFP4", "F8_E4M3"])
FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
ENCODED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4", "F8_E4M3"]
CACHE_TYPES = [*FLOATS, "F8_E4M3", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL"]
GLUS = ["swiglu", "geglu", "geglu_erf", "geglu_quick", "reglu", "swiglu_oai", "swiglu_clamp"]


def block_sizes(qtype):
    name = str(qtype)
    return _EXTRA_SIZES.get(name) or gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]


def random_blocks(qtype, shape, seed=0, gain=1):
    """Random bytes for values of `shape`, with small finite scales of both signs.

    `gain` multiplies the scales that are float16.
    """
    name, (values, size) = str(qtype), block_sizes(qtype)
    rng = np.random.default_rng(seed)
    count = math.prod(shape) // values
    blocks = rng.integers(0, 256, (count, size), np.uint8)

    def halves():
        return (gain * rng.uniform(0.002, 0.004, count) * rng.choice([-1, 1], count)).astype("<f2")

    for offset in _HALF_OFFSETS.get(name, ()):
        blocks[:, offset : offset + 2] = halves()[:, None].view(np.uint8)
    if name == "IQ1_M":
        nibbles = halves().view("<u2")[:, None] >> np.array([0, 4, 8, 12]) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    elif name == "MXFP4":
        blocks[:, 0] = rng.integers(118, 123, count)
    elif name == "NVFP4":
        blocks[:, :4] = rng.integers(0, 40, (count, 4))
    elif name == "F8_E4M3":
        blocks[blocks & 0x7F == 0x7F] = 0
    return blocks.reshape(*shape[:-1], shape[-1] // values * size)


def decode(data, qtype):
    name, data = str(qtype), np.asarray(data)
    if name == "F8_E4M3":
        return data.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    if name in ("Q1_0", "Q2_0"):
        blocks = data.reshape(-1, 18)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        codes = 2 * bits - 1 if name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
        return (blocks[:, :2].copy().view("<f2") * codes).reshape(*data.shape[:-1], -1)
    return gguf.dequantize(data, gguf.GGMLQuantizationType[name])


def glu(kind, gate, up, alpha=1.702, limit=7.0):
    def sigmoid(z):
        return (1 + np.tanh(z / 2)) / 2

    low_gate, clipped_up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    inner = math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)
    return {
        "reglu": np.maximum(gate, 0) * up,
        "geglu": gate / 2 * (1 + np.tanh(inner)) * up,
        "geglu_erf": gate / 2 * (1 + np.vectorize(math.erf, "d")(gate / math.sqrt(2))) * up,
        "geglu_quick": gate * sigmoid(1.702 * gate) * up,
        "swiglu": gate * sigmoid(gate) * up,
        "swiglu_oai": low_gate * sigmoid(alpha * low_gate) * (clipped_up + 1),
        "swiglu_clamp": low_gate * sigmoid(low_gate) * clipped_up,
    }[kind]


def assert_nmse(actual, expected, limit):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    error = np.sum((actual - expected) ** 2) / np.sum(expected**2)
    assert error <= limit, f"NMSE {error:.3g} is above {limit:.3g}"


def routed(values, x, ids, bias=None):
    """mul_mat_id of experts `[E, N, K]`, x `[T, 1 or k, K]` and ids `[T, k]`."""
    x = np.broadcast_to(np.asarray(x, np.float64), (*ids.shape, x.shape[-1]))
    y = np.zeros((*ids.shape, values.shape[1]))
    for expert in set(ids.ravel().tolist()) & set(range(len(values))):
        y[ids == expert] = x[ids == expert] @ values[expert].T
        y[ids == expert] += 0 if bias is None else bias[expert]
    return y
