"""`jaxggml quantize` on GGUF files, read back with the gguf package."""

import re
import struct

import gguf
import llama_programs
import numpy as np
import pytest
from command import assert_fails, invoke, result
from numpy.testing import assert_array_equal
from tiny_llama import byte_level_vocabulary, gguf_writer, write_model

import jaxggml as jg
from jaxggml._quantizer import stream
from jaxggml._quantizer.mixes import MIXES
from jaxggml.testing import assert_nmse


def write_llama(path, layers=2, experts=0, hidden=256, kv_heads=1, tied=True):
    rng, vocabulary = np.random.default_rng(0), byte_level_vocabulary(["h i"])
    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    block = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (256,)),
        **dict.fromkeys(["attn_q", "attn_output"], (256, 256)),
        **dict.fromkeys(["attn_k", "attn_v"], (64 * kv_heads, 256)),
        **dict.fromkeys([f"ffn_gate{suffix}", f"ffn_up{suffix}"], (*stack, hidden, 256)),
        f"ffn_down{suffix}": (*stack, 256, hidden),
        **({"ffn_gate_inp": (experts, 256)} if experts else {}),
    }
    tables = dict.fromkeys(["token_embd"] if tied else ["token_embd", "output"], (261, 256))
    shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    tensors = {
        f"{name}.weight": 0.05 * rng.standard_normal(shape, np.float32)
        for name, shape in (tables | {"output_norm": (256,)} | shapes).items()
    }
    settings = {
        "block_count": layers,
        "context_length": 128,
        "embedding_length": 256,
        "feed_forward_length": hidden,
        "attention.head_count": 4,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        **({"expert_count": experts, "expert_used_count": 2} if experts else {}),
    }
    metadata = {f"llama.{key}": value for key, value in settings.items()} | vocabulary
    write_model(path, tensors, metadata | {"general.architecture": "llama"})
    return tensors


def squares_of(tensors):
    rng = np.random.default_rng(1)
    shapes = {n: t.shape for n, t in tensors.items() if t.ndim > 1 and n.startswith("blk")}
    return {n: np.float32(rng.integers(1, 99, s[:-2] + s[-1:])) for n, s in shapes.items()}


def write_imatrix(path, squares, calls=4):
    if path.suffix == ".dat":
        with path.open("wb") as file:
            file.write(struct.pack("<i", len(squares)))
            for name, values in squares.items():
                text = name.encode()
                file.write(struct.pack(f"<i{len(text)}sii", len(text), text, calls, values.size))
                file.write((calls * values).tobytes())
        return path
    keys = {"imatrix.datasets": ["text"], "imatrix.chunk_count": 1, "imatrix.chunk_size": calls}
    with gguf_writer(path, {"general.architecture": "", "general.type": "imatrix", **keys}) as file:
        for name, values in squares.items():
            sums = calls * np.atleast_2d(values)
            file.add_tensor(f"{name}.in_sum2", sums)
            file.add_tensor(f"{name}.counts", np.full((len(sums), 1), calls, np.float32))
    return path


def read(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def types(path):
    return {name: tensor.tensor_type.name for name, tensor in read(path).items()}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.gguf"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def test_a_mix_keeps_the_model(source, out, monkeypatch):
    monkeypatch.setattr(stream, "_SLAB_VALUES", 64 * 256)
    tensors = write_llama(source, hidden=96)
    status, text, bar = invoke("quantize", source, out, "q4_k_m", terminal=True)
    assert (status, "Quantizing" in bar) == (0, True)
    assert re.search(r"^all +20 ", text, re.MULTILINE)
    expected = {"token_embd": "Q6_K", "output_norm": "F32", "blk.0.attn_q": "Q4_K"}
    expected |= {"blk.0.attn_v": "Q4_K", "blk.1.attn_v": "Q6_K"}
    expected |= {"blk.0.ffn_down": "Q5_0", "blk.1.ffn_down": "Q8_0"}  # Their rows have 96 values.
    assert types(out).items() >= {(f"{name}.weight", qtype) for name, qtype in expected.items()}
    for name, tensor in read(out).items():
        assert_nmse(gguf.dequantize(tensor.data, tensor.tensor_type), tensors[name], 6e-3)
    before, after = jg.open_gguf(source).metadata, jg.open_gguf(out).metadata
    np.testing.assert_equal({key: after[key] for key in before}, before)
    assert after["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M


@pytest.mark.parametrize("file", ["imatrix.gguf", "imatrix.dat"])
def test_each_expert_is_weighed_by_its_own_inputs(source, out, file):
    tensors = write_llama(source, layers=1, experts=3)
    squares, name = squares_of(tensors), "blk.0.ffn_up_exps.weight"
    imatrix = write_imatrix(source.with_name(file), squares)
    assert result("quantize", source, out, "Q3_K_S", "--imatrix", imatrix)["with_importance"] == 7
    expected = jg.quantize(tensors[name], "Q3_K", importance=squares[name])
    assert_array_equal(read(out)[name].data, expected.data)
    assert types(out)["blk.0.ffn_gate_inp.weight"] == "F32"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ["Q4_K", "Q6_K", "Q6_K"]),
        (["--pure"], ["Q4_K", "Q4_K", "Q4_K"]),
        (["--leave-output-tensor", "--token-embedding-type", "bf16"], ["BF16", "F32", "Q6_K"]),
        (
            ["--output-tensor-type", "f32", "--tensor-type", r"1\.attn_v=q2_k"],
            ["Q4_K", "F32", "Q2_K"],
        ),
    ],
)
def test_options_choose_types(source, out, options, expected):
    write_llama(source, hidden=32, tied=False)
    chosen = result("quantize", source, out, "Q4_K_M", "--dry-run", *options)["tensors"]
    assert [chosen[f"{n}.weight"] for n in ("token_embd", "output", "blk.1.attn_v")] == expected
    assert not out.exists()


def test_requantizing_takes_a_flag_and_applies_scales(source, out):
    x = np.random.default_rng(0).standard_normal((2, 4, 32), "f4") * np.float32([[[1]], [[50]]])
    w, ids = jg.quantize(x, "F8_E4M3"), np.arange(6, dtype=np.int32).reshape(2, 3)
    jg.save_gguf(source, {"a.weight": w, "a.input_scale": np.ones(1, "f4"), "ids.weight": ids})
    assert_fails(invoke("quantize", source, out, "F32"), 1, "a.weight is F8_E4M3 already")
    result("quantize", source, out, "F32", "--allow-requantize")
    assert types(out) == {"a.weight": "F32", "ids.weight": "I32"}
    assert_array_equal(read(out)["a.weight"].data, w.dequantize())
    assert_array_equal(read(out)["ids.weight"].data, ids)


def test_a_failure_leaves_the_old_file(source, out):
    good = np.ones((2, 32), np.float32)
    jg.save_gguf(source, {"a.weight": good, "b.weight": good * np.nan})
    out.write_text("old")
    assert_fails(invoke("quantize", source, out, "Q8_0"), 1, "b.weight has a value that is not fin")
    assert out.read_text() == "old"
    assert sorted(out.parent.iterdir()) == [source, out]


@pytest.mark.parametrize("kind", ["x.weight", "x_norm.weight", "x.bias"])
def test_a_nan_is_an_error_also_in_what_is_copied(source, out, kind):
    jg.save_gguf(source, {kind: np.full((2, 32), np.nan, np.float32)}, {})
    assert_fails(
        invoke("quantize", source, out, "F32"), 1, f"{kind} has a value that is not finite"
    )


@pytest.mark.parametrize("mix", ["Q8_0", "BF16", "F32"])
def test_a_float_weights_scale_keeps_its_meaning(source, out, mix):
    weight = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float16)
    per_column = {"y.weight": weight, "y.scale": np.ones(32, np.float32)}
    jg.save_gguf(source, {"x.weight": weight, "x.scale": np.float32([3])} | per_column, {})
    result("quantize", source, out, mix)
    for file in map(jg.open_gguf, (source, out)):
        assert list(file) == ["x.weight", *per_column]
        assert_nmse(jg.dequantize(file["x.weight"]), 3 * weight.astype(float), 1e-4)
        assert_array_equal(file["y.weight"], weight)


def test_a_tiny_mix_needs_an_importance_for_every_matrix(source, out):
    squares = squares_of(write_llama(source))
    del squares["blk.1.ffn_up.weight"]
    options = "IQ2_XS", "--dry-run", "--imatrix", write_imatrix(source.with_name("i.dat"), squares)
    assert_fails(invoke("quantize", source, out, *options), 1, "lacks blk.1.ffn_up.weight")
    result("quantize", source, out, *options, "--tensor-type", "1.ffn_up=Q4_K")


def test_mxfp4_moe_is_for_experts_alone(source, out):
    stack, names = (
        np.ones((2, 2, 32), np.float32),
        ["blk.0.attn_k_b.weight", "blk.0.ffn_up_exps.weight"],
    )
    jg.save_gguf(source, dict.fromkeys(names, stack), {})
    types = result("quantize", source, out, "MXFP4_MOE")["tensors"]
    assert [types[name] for name in names] == ["Q8_0", "MXFP4"]


def test_a_weight_does_not_become_infinite(source, out):
    jg.save_gguf(source, {"a.weight": np.full((2, 256), 1e8, np.float32)}, {})
    for mix in ("Q8_0", "Q4_0", "Q4_K_M"):
        assert_fails(invoke("quantize", source, out, mix), 1, "1e+08, which is too large for")
    jg.save_gguf(source, {"a.weight": np.full((2, 32), 7e4, np.float32)})
    assert_fails(invoke("quantize", source, out, "F16"), 1, "70000, which is too large for F16")
    result("quantize", source, out, "BF16")
    assert_nmse(jg.open_gguf(out)["a.weight"], np.full((2, 32), 7e4), 1e-5)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("in.gguf in.gguf Q8_0", 1, "it is one of the inputs"),
        ("link.gguf in.gguf Q8_0", 1, "it is one of the inputs"),
        ("in.gguf no/out.gguf Q8_0", 1, "there is no folder no"),
        ("in.gguf . Q8_0", 1, "not a regular file"),
        ("none.gguf out.gguf Q8_0", 1, "No such file"),
        (". out.gguf Q8_0", 1, "config.json"),
        ("in.gguf out.gguf Q9", 2, "invalid choice: 'Q9'"),
        ("in.gguf out.gguf IQ2_XS", 1, "IQ2_XS needs --imatrix"),
        ("in.gguf out.gguf Q4_0 --imatrix in.gguf", 1, "not an imatrix file"),
        ("in.gguf out.gguf Q4_0 --imatrix short.dat", 1, "cut short"),
        ("in.gguf out.gguf Q4_0 --imatrix other.dat", 1, "names none of these tensors"),
        ("in.gguf out.gguf Q4_0 --imatrix wide.dat", 1, "it has 64 values for a.weight"),
        ("in.gguf out.gguf Q4_0 --imatrix nan.dat", 1, "negative or not finite"),
        ("in.gguf out.gguf Q4_0 --tensor-type q8_0", 2, "REGEX=FORMAT"),
        ("in.gguf out.gguf Q4_0 --tensor-type (=q8_0", 2, "no regular expression"),
        ("in.gguf out.gguf Q4_0 --tensor-type z=q8_0", 1, "matches no weight matrix"),
        ("in.gguf out.gguf Q4_0 --output-tensor-type nvfp4", 2, "needs a scale tensor"),
    ],
)
def test_bad_input_is_one_line(source, out, monkeypatch, arguments, status, message):
    monkeypatch.chdir(source.parent)
    row = np.ones(32, np.float32)
    jg.save_gguf(source, {"a.weight": np.stack([row, row])})
    source.with_name("link.gguf").symlink_to(source)
    source.with_name("short.dat").write_text("no imatrix")
    write_imatrix(source.with_name("other.dat"), {"b.weight": row})
    write_imatrix(source.with_name("wide.dat"), {"a.weight": np.tile(row, 2)})
    write_imatrix(source.with_name("nan.dat"), {"a.weight": row * np.nan})
    assert_fails(invoke("quantize", *arguments.split()), status, message)
    assert not out.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        {"layers": 17, "kv_heads": 2, "tied": False},
        {"layers": 8, "hidden": 96},
        {"layers": 8, "experts": 8},
        {"layers": 8, "experts": 4, "kv_heads": 4},
    ],
)
def test_the_mixes_are_those_of_llama_quantize(source, out, model):
    imatrix = write_imatrix(
        source.with_name("imatrix.gguf"), squares_of(write_llama(source, **model))
    )
    for name in sorted(MIXES.keys() - {"Q1_0", "Q2_0"}):  # Packaged versions predate these two.
        for options in [["--imatrix", imatrix], []][: 2 - MIXES[name].needs_imatrix]:
            log = "".join(
                llama_programs.call("llama-quantize", "--dry-run", *options, source, name)
            )
            lines = re.findall(r"\] (\S+) +- \[.*type = +(\w+),(?:.*\((\w+)\))?", log)
            theirs = {tensor: (new or old).upper() for tensor, old, new in lines}
            ours = result("quantize", source, out, name, "--dry-run", *options)["tensors"]
            assert ours == theirs, name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q5_K_M", "Q3_K_L", "IQ3_XXS", "IQ2_M", "IQ1_M", "TQ1_0"])
def test_llama_cpp_reads_our_values(source, out, name):
    imatrix = write_imatrix(source.with_name("imatrix.dat"), squares_of(write_llama(source)))
    result("quantize", source, out, name, "--imatrix", imatrix)
    llama_programs.call("llama-quantize", "--allow-requantize", out, source, "F32")
    ours = jg.open_gguf(out)
    for key, tensor in read(source).items():
        assert_array_equal(tensor.data, jg.dequantize(ours[key]))
    llama_programs.call("llama-completion", "-m", out, "-p", "hi", "-n", 2, "-t", 1, "-no-cnv")
