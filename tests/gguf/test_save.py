"""Written files, as the `gguf` package reads them."""

import os
import stat
import subprocess
import sys
import weakref
from collections import UserDict

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxggml as jg
from jaxggml.testing._blocks import random_blocks

ONE = np.float32([1])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "模型.gguf"


def read_tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def weight(*shape, scale=None):
    return jg.QuantizedArray(random_blocks(jg.QType.Q8_0, shape), "q8_0", scale)


class Lazy(UserDict):
    """Calls a value to make the tensor."""

    def __getitem__(self, name):
        return self.data[name]()


def test_quantized_tensors(path):
    names = gguf.GGMLQuantizationType.__members__
    stored = {
        q: random_blocks(q, (2, 3, 256)) for q in jg.QType if q.is_quantized and q.name in names
    }
    jg.save_gguf(str(path), {q.name: jg.QuantizedArray(data, q) for q, data in stored.items()}, {})
    for (qtype, data), tensor in zip(stored.items(), read_tensors(path).values(), strict=True):
        assert (tensor.tensor_type.name, list(tensor.shape)) == (qtype.name, [256, 3, 2])
        np.testing.assert_array_equal(tensor.data, data)


@pytest.mark.parametrize(
    ("convert", "dtype", "type_name"),
    [
        (jnp.asarray, "float32", "F32"),
        (jnp.asarray, "float16", "F16"),
        (jnp.asarray, "bfloat16", "BF16"),
        (jnp.asarray, "int32", "I32"),
        (np.asfortranarray, "bfloat16", "BF16"),
        (np.asfortranarray, "int8", "I8"),
        (np.asfortranarray, "int16", "I16"),
        (np.asfortranarray, "int64", "I64"),
        (np.asfortranarray, "float64", "F64"),
    ],
)
def test_plain_tensors(path, convert, dtype, type_name):
    values = np.arange(-3, 3).reshape(2, 3).astype(dtype)
    jg.save_gguf(path, {"t": convert(values)})
    tensor = read_tensors(path)["t"]
    assert (tensor.tensor_type.name, list(tensor.shape)) == (type_name, [3, 2])
    assert tensor.data.tobytes() == values.tobytes()


def test_a_64_bit_jax_array_keeps_its_bits_once_x64_is_off(path):
    with jax.enable_x64(True):
        values = jnp.array([1 + 2**-40])
    jg.save_gguf(path, {"t": values})
    assert read_tensors(path)["t"].data.tolist() == [1 + 2**-40]


def test_a_float8_array_is_saved_as_f8_e4m3(path):
    jg.save_gguf(path, {"t": jnp.array([[1, -2, 448]], jnp.float8_e4m3fn)})
    loaded = jg.open_gguf(path)["t"]
    assert (loaded.qtype, loaded.data.tolist()) == (jg.QType.F8_E4M3, [[0x38, 0xC0, 0x7E]])


@pytest.mark.parametrize(
    ("shape", "scale", "stored"),
    [((4, 32), 0.5, [0.5]), ((32,), 0.5, [0.5]), ((3, 4, 32), np.float32([1, 2, 3]), [1, 2, 3])],
)
def test_a_scale_is_written_beside_its_weight(path, shape, scale, stored):
    jg.save_gguf(path, {"x.weight": weight(*shape, scale=scale)})
    tensors = read_tensors(path)
    assert list(tensors) == ["x.weight", "x.scale"]
    np.testing.assert_array_equal(tensors["x.scale"].data, np.float32(stored), strict=True)


@pytest.mark.parametrize(
    ("key", "value", "types"),
    [
        ("llama.block_count", 30, "UINT32"),
        ("k", -1, "INT32"),
        ("k", 2**32, "UINT64"),
        ("k", -(2**40), "INT64"),
        ("k", 0.5, "FLOAT32"),
        ("k", True, "BOOL"),
        ("k", "é", "STRING"),
        ("k", np.uint16(7), "UINT16"),
        ("k", np.float64(0.1), "FLOAT64"),
        ("k", np.array(7, np.int8), "INT8"),
        ("llama.rope.freq_base", 100000, "FLOAT32"),
        ("granite.logit_scale", 6, "FLOAT32"),
        ("general.sampling.top_k", 40, "INT32"),
        ("tokenizer.ggml.token_type", [gguf.TokenType.NORMAL, 3], "ARRAY INT32"),
        ("tokenizer.ggml.scores", [0, -1], "ARRAY FLOAT32"),
        ("k", [1, 0.5], "ARRAY FLOAT32"),
        ("k", [1, 2**40], "ARRAY INT64"),
        ("k", (True, False), "ARRAY BOOL"),
        ("k", ["a", ""], "ARRAY STRING"),
        ("k", np.array(["a", "bc"]), "ARRAY STRING"),
        ("k", b"\0\xff", "ARRAY UINT8"),
        ("k", np.arange(6, dtype=np.uint32)[::2], "ARRAY UINT32"),
        ("k", [np.int16(1), np.int16(2)], "ARRAY INT16"),
    ],
)
def test_metadata_gets_the_types_llama_cpp_expects(path, key, value, types):
    jg.save_gguf(path, {}, {key: value})
    field = gguf.GGUFReader(path).fields[key]
    assert [kind.name for kind in field.types] == types.split()
    assert field.contents() == (list(value) if "ARRAY" in types else value)


def test_jax_arrays_and_matrices_as_metadata(path):
    jg.save_gguf(path, {}, {"n": jnp.int16(3), "m": jnp.arange(4, dtype=jnp.uint8).reshape(2, 2)})
    n, m = jg.open_gguf(path).metadata.values()
    assert (n.dtype, n) == (np.int16, 3)
    np.testing.assert_array_equal(np.stack(m), np.uint8([[0, 1], [2, 3]]), strict=True)


def test_alignment(path):
    jg.save_gguf(path, {"a": ONE, "b": 2 * ONE}, {"general.alignment": 256})
    found = [(t.data_offset, t.data.item()) for t in read_tensors(path).values()]
    assert found == [(256, 1), (512, 2)]


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: {"x.weight": weight(4, 32, scale=np.ones((4, 1)))}, ValueError, "not per row"),
        (lambda: {"x": weight(4, 32, scale=2.0)}, ValueError, "end in '.weight'"),
        (lambda: {"x.weight": weight(4, 32, scale=2.0), "x.scale": ONE}, ValueError, "given as"),
        (lambda: {"x.weight": weight(4, 32), "x.scale": np.ones(4, "f")}, ValueError, "neither"),
        (lambda: {"x": weight(32, 32).mT}, ValueError, "transposed"),
        (lambda: {"é" * 32: ONE}, ValueError, "63 bytes"),
        (lambda: {"x": ONE.reshape(1, 1, 1, 1, 1)}, ValueError, "4 dimensions"),
        (lambda: {"x": np.zeros(3, np.uint8)}, TypeError, "dtype uint8"),
        (lambda: {"x": np.zeros(3, ">f4")}, TypeError, "dtype >f4"),
        (lambda: {"x": [1.0]}, TypeError, "not list"),
        (lambda: {3: ONE}, TypeError, "not 3"),
    ],
)
def test_tensors_that_gguf_cannot_hold(path, make, error, cause):
    tensors = make()
    with pytest.raises(error, match=f"save_gguf: .*{cause}"):
        jg.save_gguf(path, tensors)
    assert not path.exists()


ENDLESS = []
ENDLESS.append(ENDLESS)


@pytest.mark.parametrize(
    ("metadata", "error", "cause"),
    [
        ({"k": None}, TypeError, "'k' holds NoneType"),
        ({"k": {"a": 1}}, TypeError, "'k' holds dict"),
        ({"k": [1, "a"]}, TypeError, "'k' holds int, str"),
        ({"k": np.float16(1)}, TypeError, "'k' has dtype float16"),
        ({"k": np.zeros(0, np.float16)}, TypeError, "'k' has dtype float16"),
        ({"k": 2**64}, ValueError, "'k' is out of range"),
        ({"k": [-1, 2**63]}, ValueError, "'k' is out of range"),
        ({"k": 1e300}, ValueError, "'k' is out of range"),
        ({"k": ENDLESS}, ValueError, "'k' nests deeper"),
        ({"": 1}, ValueError, "must not be empty"),
        ({3: 1}, TypeError, "not 3"),
        ({"general.alignment": 48}, ValueError, "power of two, not 48"),
        ({"general.alignment": 0}, ValueError, "power of two, not 0"),
    ],
)
def test_metadata_that_gguf_cannot_hold(path, metadata, error, cause):
    with pytest.raises(error, match=f"save_gguf: .*{cause}"):
        jg.save_gguf(path, {}, metadata)
    assert not path.exists()


def test_a_lazy_mapping_is_never_held_whole(path):
    made, alive = [], []

    def make():
        alive.append(sum(reference() is not None for reference in made))
        tensor = np.ones(8, np.float32)
        made.append(weakref.ref(tensor))
        return tensor

    jg.save_gguf(path, Lazy({f"t{i}": make for i in range(10)}))
    assert max(alive) == 1
    assert [t.data.tolist() for t in read_tensors(path).values()] == [[1] * 8] * 10


@pytest.mark.parametrize("failure", [OSError("disk full"), KeyboardInterrupt()], ids=repr)
def test_a_write_that_fails_halfway_leaves_the_old_file(path, failure):
    jg.save_gguf(path, {"old": ONE})
    before = path.read_bytes()

    def fail_once_data_is_written():
        if any(p.stat().st_size > 2**16 for p in path.parent.rglob("*")):
            raise failure
        return ONE

    tensors = Lazy(a=lambda: np.ones(2**16, np.float32), b=fail_once_data_is_written)
    with pytest.raises(type(failure)):
        jg.save_gguf(path, tensors)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_tensor_that_changes_shape_during_the_write(path):
    sizes = iter([1, 2])
    with pytest.raises(ValueError, match="'t' changed"):
        jg.save_gguf(path, Lazy(t=lambda: np.ones(next(sizes), np.float32)))


@pytest.mark.parametrize("convert", [lambda file: file, dict], ids=["file", "dict"])
def test_overwriting_the_file_being_read(path, convert):
    values = np.arange(5000, dtype=np.float32)
    jg.save_gguf(path, {"t": values}, {"general.alignment": 64})
    file = jg.open_gguf(path)
    held = file["t"]
    jg.save_gguf(path, convert(file), {**file.metadata, "note": "moves the data " * 20})

    assert "note" in gguf.GGUFReader(path).fields
    for found in (read_tensors(path)["t"].data, held, file["t"]):
        np.testing.assert_array_equal(found, values)


def test_permissions_follow_the_umask_or_the_old_file(path):
    umask = os.umask(0o022)
    try:
        jg.save_gguf(path, {})
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o644
    path.chmod(0o600)
    jg.save_gguf(path, {})
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_files_metadata_is_dropped_only_on_request(path):
    jg.save_gguf(path, {"t": ONE}, {"tokenizer.ggml.tokens": ["a"]})
    with pytest.raises(ValueError, match="would lose the metadata"):
        jg.save_gguf(path, dict(jg.open_gguf(path)))
    assert jg.open_gguf(path).metadata == {"tokenizer.ggml.tokens": ["a"]}
    jg.save_gguf(path, {"t": ONE}, {})
    jg.save_gguf(path, {"u": ONE})
    assert (list(file := jg.open_gguf(path)), file.metadata) == (["u"], {})


def test_a_killed_writers_folder_is_removed_and_a_live_ones_is_not(path):
    program = (
        "import pathlib, sys\n"
        "from jaxggml._gguf.replacing import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])):\n"
        "    print(flush=True)\n"
        "    input()"
    )
    command = [sys.executable, "-c", program, path.with_name("other.gguf")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        jg.save_gguf(path, {"t": ONE})
        assert len(list(path.parent.glob(".partial-gguf-*"))) == 1
        writer.kill()
    jg.save_gguf(path, {"t": ONE})
    assert list(path.parent.iterdir()) == [path]
