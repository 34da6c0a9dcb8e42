"""Tiny random Llama models and vocabularies, and a float64 NumPy decoder to check them against."""

import gguf
import numpy as np

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = {"<s>": CONTROL, "</s>": CONTROL, "<|im_start|>": CONTROL, "<|im_end|>": CONTROL}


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


def write_model(path, tensors, metadata, formats=("F32",)):
    """Writes with the `gguf` package, the matrices cycling through `formats`.

    Returns the values that the file holds.
    """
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
    stored = {}
    for i, (name, tensor) in enumerate(tensors.items()):
        qtype = gguf.GGMLQuantizationType[formats[i % len(formats)] if tensor.ndim == 2 else "F32"]
        data = gguf.quantize(tensor, qtype)
        writer.add_tensor(name, data, raw_dtype=qtype)
        stored[name] = gguf.dequantize(data, qtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return stored


def reference_logits(tensors, metadata, tokens, rotate_halves=False):
    """Logits after every token, one head at a time and with no cache."""
    tensors = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
    heads = metadata["llama.attention.head_count"]
    size = len(tensors["blk.0.attn_q.weight"]) // heads
    frequencies = metadata.get("llama.rope.freq_base", 1e4) ** (-2 * np.arange(size // 2) / size)
    frequencies /= tensors.get("rope_freqs.weight", 1)
    frequencies /= metadata.get("llama.rope.scaling.factor", 1)
    turn = np.exp(1j * np.outer(np.arange(len(tokens)), frequencies))

    def linear(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(name, x):
        power = (x**2).mean(-1, keepdims=True) + metadata["llama.attention.layer_norm_rms_epsilon"]
        return x / np.sqrt(power) * tensors[f"{name}.weight"]

    def rotate(x):
        real, imaginary = np.hsplit(x, 2) if rotate_halves else (x[:, ::2], x[:, 1::2])
        return (real + 1j * imaginary) * turn

    x = tensors["token_embd.weight"][tokens]
    for i in range(metadata["llama.block_count"]):
        normed = norm(f"blk.{i}.attn_norm", x)
        q, k, v = (linear(f"blk.{i}.attn_{name}", normed) for name in "qkv")
        q, k, v = (np.hsplit(a, a.shape[1] // size) for a in (q, k, v))
        attended = []
        for head in range(heads):
            shared = head * len(k) // heads
            scores = (rotate(q[head]) @ rotate(k[shared]).conj().T).real / np.sqrt(size)
            weights = np.tril(np.exp(scores))
            attended.append(weights @ v[shared] / weights.sum(1, keepdims=True))
        x = x + linear(f"blk.{i}.attn_output", np.hstack(attended))
        normed = norm(f"blk.{i}.ffn_norm", x)
        gate, up = linear(f"blk.{i}.ffn_gate", normed), linear(f"blk.{i}.ffn_up", normed)
        x = x + linear(f"blk.{i}.ffn_down", gate / (1 + np.exp(-gate)) * up)
    return linear("output" if "output.weight" in tensors else "token_embd", norm("output_norm", x))


def reference_greedy(tensors, metadata, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference_logits(tensors, metadata, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
