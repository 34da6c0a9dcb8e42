"""Tiny random models and vocabularies, and a float64 NumPy decoder to check them against."""

import contextlib
import functools
import itertools
import re

import gguf
import ml_dtypes
import numpy as np

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = {"<s>": CONTROL, "</s>": CONTROL, "<|im_start|>": CONTROL, "<|im_end|>": CONTROL}
# What Hugging Face's checkpoints call the parts of GGUF's names.
CHECKPOINT_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_sinks": "self_attn.sinks",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def byte_level_vocabulary(merges=(), extra=SPECIAL, pre="gpt-2"):
    """Ids 0 to 255 are the bytes; the merged tokens and then `extra` follow."""
    visible = [b for b in range(256) if chr(b).isprintable() and b != 32]
    hidden = [b for b in range(256) if b not in visible]
    tokens = [chr(b) if b in visible else chr(256 + hidden.index(b)) for b in range(256)]
    tokens += [merge.replace(" ", "") for merge in merges]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens + list(extra),
        "tokenizer.ggml.token_type": [NORMAL] * len(tokens) + list(extra.values()),
        "tokenizer.ggml.merges": list(merges),
        "tokenizer.ggml.bos_token_id": len(tokens),
        "tokenizer.ggml.eos_token_id": len(tokens) + 1,
    }


def sentencepiece_vocabulary(scores):
    """Laid out as Llama 2's: three special tokens, the bytes, then the scored pieces."""
    bytes_ = [f"<0x{b:02X}>" for b in range(256)]
    types = [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * len(scores)
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *bytes_, *scores],
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.scores": [0.0] * 259 + [float(score) for score in scores.values()],
    }


# Those of `random_model`, as a Hugging Face config.json has them.
CHECKPOINT_SIZES = {
    "num_hidden_layers": 2,
    "max_position_embeddings": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 2**-10,
    "vocab_size": 261,
}


def random_model(*, kv_heads=2, head_size=16, tied=True, biases=False, vocabulary=None):
    """Float32 tensors and metadata of a two-layer model with four heads."""
    rng = np.random.default_rng(0)
    vocabulary = vocabulary or byte_level_vocabulary(["h i"])
    width, hidden, heads, count = 64, 96, 4, len(vocabulary["tokenizer.ggml.tokens"])
    tensors = {}

    def add_matrix(name, rows, columns, bias=biases):
        tensors[f"{name}.weight"] = rng.normal(0, 1.5 * columns**-0.5, (rows, columns))
        if bias:
            tensors[f"{name}.bias"] = rng.normal(0, 0.3, rows)

    add_matrix("token_embd", count, width, bias=False)
    if not tied:
        add_matrix("output", count, width, bias=False)
    tensors["output_norm.weight"] = rng.uniform(0.5, 1.5, width)
    for block in ("blk.0", "blk.1"):
        tensors[f"{block}.attn_norm.weight"] = rng.uniform(0.5, 1.5, width)
        tensors[f"{block}.ffn_norm.weight"] = rng.uniform(0.5, 1.5, width)
        add_matrix(f"{block}.attn_q", heads * head_size, width)
        add_matrix(f"{block}.attn_k", kv_heads * head_size, width)
        add_matrix(f"{block}.attn_v", kv_heads * head_size, width)
        add_matrix(f"{block}.attn_output", width, heads * head_size)
        add_matrix(f"{block}.ffn_gate", hidden, width)
        add_matrix(f"{block}.ffn_up", hidden, width)
        add_matrix(f"{block}.ffn_down", width, hidden)
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": 2,
        "llama.context_length": 128,
        "llama.embedding_length": width,
        "llama.feed_forward_length": hidden,
        "llama.attention.head_count": heads,
        "llama.attention.layer_norm_rms_epsilon": 2**-10,
    }
    if kv_heads != heads:
        metadata["llama.attention.head_count_kv"] = kv_heads
    if head_size != width // heads:
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            metadata[f"llama.{key}"] = head_size
    return {name: t.astype(np.float32) for name, t in tensors.items()}, metadata | vocabulary


def renamed(metadata, architecture, settings):
    """A Llama's metadata under another architecture's name, with more keys there."""
    metadata = {re.sub(r"^llama\.", f"{architecture}.", key): v for key, v in metadata.items()}
    metadata |= {f"{architecture}.{key}": value for key, value in settings.items()}
    return metadata | {"general.architecture": architecture}


def with_experts(tensors, experts=6, hidden=96, merged=False, shared=0, biases=False):
    """The tensors with experts, three for each token, in place of the MLP, and their settings."""
    rng, width = np.random.default_rng(1), len(tensors["output_norm.weight"])
    settings = {"expert_count": experts, "expert_used_count": 3}
    shapes = {"gate_inp": (experts, width), "down_exps": (experts, width, hidden)}
    if merged:
        shapes["gate_up_exps"] = (experts, 2 * hidden, width)
    else:
        shapes["gate_exps"] = shapes["up_exps"] = (experts, hidden, width)
    if shared:
        settings["expert_shared_feed_forward_length"] = shared
        shapes["gate_shexp"] = shapes["up_shexp"] = (shared, width)
        shapes["down_shexp"] = (width, shared)
    dense = ("ffn_gate", "ffn_up", "ffn_down")
    tensors = {name: t for name, t in tensors.items() if name.split(".")[-2] not in dense}
    for block, (name, shape) in itertools.product((0, 1), shapes.items()):
        values = rng.normal(0, 1.5 * shape[-1] ** -0.5, shape)
        tensors[f"blk.{block}.ffn_{name}.weight"] = values.astype(np.float32)
        if biases:
            tensors[f"blk.{block}.ffn_{name}.bias"] = rng.normal(0, 1, shape[:-1]).astype("f4")
    return tensors, settings


def random_granite(*, experts=6, merged=False, shared=0, **options):
    """`random_model` with Granite's scales and, unless `experts` is 0, three experts a token."""
    tensors, metadata = random_model(**options)
    settings = {}
    if experts:
        tensors, settings = with_experts(tensors, experts, merged=merged, shared=shared)
    settings |= {
        "embedding_scale": 3.0,
        "attention.scale": 0.375,
        "residual_scale": 0.625,
        "logit_scale": 0.5,
    }
    return tensors, renamed(metadata, "granitemoe" if experts else "granite", settings)


@contextlib.contextmanager
def gguf_writer(path, metadata):
    """The `gguf` package's writer, for adding tensors to."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    add = {
        str: writer.add_string,
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        list: writer.add_array,
    }
    for key, value in metadata.items():
        if key != "general.architecture":
            add[type(value)](key, value)
    yield writer
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(path, tensors, metadata, formats=("F32",)):
    """Writes the matrices cycling through `formats`, and returns the values that the file holds."""
    stored = {}
    with gguf_writer(path, metadata) as writer:
        for (name, tensor), format_ in zip(tensors.items(), itertools.cycle(formats)):
            is_matrix = tensor.ndim > 1 and name.endswith(".weight")
            qtype = gguf.GGMLQuantizationType[format_ if is_matrix else "F32"]
            data = gguf.quantize(tensor, qtype)
            writer.add_tensor(name, data, raw_dtype=qtype)
            stored[name] = gguf.dequantize(data, qtype)
    return stored


def fitted(x, format_):
    """Each block's least-squares fit, to the best of eight roundings around ggml's own."""
    top, has_min = 2 ** int(format_[1]) - 1, format_.endswith("1")
    middle, result = top / 2 if has_min else (top + 1) / 2, []
    for block in x.reshape(-1, 32):
        origin = (block.min() + block.max()) / 2 if has_min else 0
        radius = block.max() - origin if has_min else -block[abs(block).argmax()]
        fits = []
        for reach in middle + np.arange(-3, 5) * 0.26:
            codes = np.floor((block - origin) / radius * reach + middle + 0.5).clip(0, top)
            basis = np.stack([codes, np.ones(32)] if has_min else [codes - middle], axis=1)
            factors, error, _, _ = np.linalg.lstsq(basis, block)
            fits.append((error, basis @ factors.astype(np.float16)))
        result.append(min(fits, key=lambda fit: fit[0])[1])
    return np.reshape(result, x.shape)


def as_stored(x, format_, scale, hadamard_width):
    if format_ is None:
        return x
    if format_ == "F8_E4M3":
        return np.clip(x / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(x.dtype) * scale
    qtype = gguf.GGMLQuantizationType[format_]
    turn = np.eye(x.shape[1])
    if gguf.GGML_QUANT_SIZES[qtype][0] > 1:
        pairs = [np.array([[1, 1], [1, -1]]) / np.sqrt(2)] * int(np.log2(hadamard_width))
        turn = functools.reduce(np.kron, pairs, np.eye(x.shape[1] // hadamard_width))
    if format_[:2] in ("Q4", "Q5"):
        return fitted(x @ turn, format_) @ turn
    return gguf.dequantize(gguf.quantize(np.float32(x @ turn), qtype), qtype) @ turn


def reference_turns(settings, size, divisors, count):
    """What RoPE multiplies each pair by, as complex numbers `[count, size / 2]`."""
    # YaRN's range may end past the head's last pair.
    speeds = settings.get("rope.freq_base", 1e4) ** (-2 * np.arange(size) / size)
    factor, stretched = settings.get("rope.scaling.factor", 1), np.ones(size)
    magnitude = settings.get("rope.scaling.attn_factor", 1)
    if settings.get("rope.scaling.type") == "yarn":
        circles = speeds * settings["rope.scaling.original_context_length"] / (2 * np.pi)
        low = max(np.sum(circles >= settings.get("rope.scaling.yarn_beta_fast", 32)) - 1, 0)
        high = np.sum(circles > settings.get("rope.scaling.yarn_beta_slow", 1))
        stretched = np.clip((np.arange(size) - low) / (high - low), 0, 1)
        magnitude *= 1 + np.log(factor) / 10
    speeds = (speeds * (1 - stretched) + speeds / factor * stretched)[: size // 2] / divisors
    return magnitude * np.exp(1j * np.outer(np.arange(count), speeds))


def reference_logits(tensors, metadata, tokens, rotate_halves=False, cache_types=(None, None)):
    """Logits after every token, one head at a time and with no cache, but rounding as one would."""
    tensors = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
    architecture = metadata["general.architecture"]
    settings = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    rotate_halves |= architecture.startswith(("qwen", "gpt-oss"))
    heads = settings["attention.head_count"]
    size = tensors["blk.0.attn_output.weight"].shape[1] // heads
    turn = reference_turns(settings, size, tensors.get("rope_freqs.weight", 1), len(tokens))
    distance = np.subtract.outer(np.arange(len(tokens)), np.arange(len(tokens)))

    def linear(name, x):
        bias = np.atleast_1d(tensors.get(f"{name}.bias", 0))[..., None, :]
        return x @ tensors[f"{name}.weight"].mT + bias

    def norm(name, x):
        power = (x**2).mean(-1, keepdims=True) + settings["attention.layer_norm_rms_epsilon"]
        return x / np.sqrt(power) * tensors[f"{name}.weight"]

    def rotate(x):
        real, imaginary = np.hsplit(x, 2) if rotate_halves else (x[:, ::2], x[:, 1::2])
        return np.ascontiguousarray((real + 1j * imaginary) * turn).view(np.float64)

    def capped(kind, logits):
        cap = settings.get(f"{kind}_logit_softcapping")
        return cap * np.tanh(logits / cap) if cap else logits

    def swiglu(gate, up):
        if architecture == "gpt-oss":
            gate = np.minimum(gate, 7)
            return gate / (1 + np.exp(-1.702 * gate)) * (np.clip(up, -7, 7) + 1)
        return gate / (1 + np.exp(-gate)) * up

    def mlp(pattern, x):
        gate, up = linear(pattern.format("gate"), x), linear(pattern.format("up"), x)
        return linear(pattern.format("down"), swiglu(gate, up))

    def mixture(block, x):
        """Runs every expert on every token, and gives those not chosen a weight of zero."""
        odds = np.exp(linear(f"{block}.ffn_gate_inp", x))
        of_all = odds.sum(1, keepdims=True)
        odds *= odds >= np.sort(odds)[:, [-settings["expert_used_count"]]]
        if f"{block}.ffn_gate_up_exps.weight" in tensors:
            hidden = swiglu(*np.split(linear(f"{block}.ffn_gate_up_exps", x), 2, axis=-1))
            outputs = linear(f"{block}.ffn_down_exps", hidden)
        else:
            outputs = mlp(block + ".ffn_{}_exps", x)
        total = odds.sum(1, keepdims=True) if settings.get("expert_weights_norm", True) else of_all
        y = np.einsum("te,etd->td", odds / total, outputs) * settings.get("expert_weights_scale", 1)
        if f"{block}.ffn_up_shexp.weight" in tensors:
            y += mlp(block + ".ffn_{}_shexp", x)
        return y

    def attention(block, x, window):
        if f"{block}.attn_qkv.weight" in tensors:
            rows = np.hsplit(y := linear(f"{block}.attn_qkv", x), y.shape[1] // size)
            q, (k, v) = rows[:heads], np.split(np.array(rows[heads:]), 2)
        else:
            q, k, v = (linear(f"{block}.attn_{name}", x) for name in "qkv")
            q, k, v = (np.hsplit(a, a.shape[1] // size) for a in (q, k, v))
        if architecture.startswith("qwen3"):
            q, k = (norm(f"{block}.attn_{n}_norm", np.array(a)) for n, a in (("q", q), ("k", k)))
        k_scale, v_scale = (tensors.get(f"{block}.attn_{n}.{n}_scale", 1) for n in "kv")
        sinks = np.exp(tensors.get(f"{block}.attn_sinks.weight", np.full(heads, -np.inf)))
        attended = []
        for head in range(heads):
            shared = head * len(k) // heads
            keys = as_stored(rotate(k[shared]), cache_types[0], k_scale, size)
            scores = rotate(q[head]) @ keys.T * settings.get("attention.scale", 1 / np.sqrt(size))
            weights = np.exp(capped("attn", scores))
            weights *= (distance >= 0) & (distance < window)
            values = as_stored(v[shared], cache_types[1], v_scale, 32)
            attended.append(weights @ values / (weights.sum(1, keepdims=True) + sinks[head]))
        return linear(f"{block}.attn_output", np.hstack(attended))

    residual, gpt_oss = settings.get("residual_scale", 1), architecture == "gpt-oss"
    x = tensors["token_embd.weight"][tokens] * settings.get("embedding_scale", 1)
    for i in range(settings["block_count"]):
        window = np.inf if gpt_oss and i % 2 else settings.get("attention.sliding_window", np.inf)
        x = x + residual * attention(f"blk.{i}", norm(f"blk.{i}.attn_norm", x), window)
        normed = norm(f"blk.{i}.{'post_attention' if gpt_oss else 'ffn'}_norm", x)
        if f"blk.{i}.ffn_gate_inp.weight" in tensors:
            x = x + residual * mixture(f"blk.{i}", normed)
        else:
            x = x + residual * mlp(f"blk.{i}.ffn_{{}}", normed)
    output = "output" if "output.weight" in tensors else "token_embd"
    return capped("final", linear(output, norm("output_norm", x)) / settings.get("logit_scale", 1))


def reference_greedy(tensors, metadata, prompt, count, **options):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference_logits(tensors, metadata, tokens, **options)[-1].argmax()))
    return tokens[len(prompt) :]
