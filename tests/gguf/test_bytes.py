"""Files packed byte by byte: what no writer at hand produces, and what is damaged."""

import os
import struct
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxggml as jg

U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64 = range(13)
CODES = dict(zip([*range(8), U64, I64, F64], "BbHhIif?Qqd", strict=True))


def string(data):
    return struct.pack("<Q", len(data)) + data


def key(name, type_id, body):
    return string(name.encode()) + struct.pack("<I", type_id) + body


def number(name, type_id, value):
    return key(name, type_id, struct.pack("<" + CODES[type_id], value))


def array(type_id, count, body=b""):
    return struct.pack("<IQ", type_id, count) + body


def tensor(name, dims, type_id=0, offset=0):
    return string(name.encode()) + struct.pack(
        f"<I{len(dims)}QIQ", len(dims), *dims, type_id, offset
    )


def pack(keys=(), tensors=(), data=b"", *, version=3, alignment=32):
    head = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    head += b"".join([*keys, *tensors])
    return head + bytes(-len(head) % alignment) + data


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


def opened(path, contents):
    # Earlier contents may still be mapped, so they are replaced rather than overwritten.
    path.unlink(missing_ok=True)
    path.write_bytes(contents)
    return jg.open_gguf(path)


EIGHT_FLOATS = struct.pack("<8f", *range(8))
EVERY_KIND_OF_KEY = [
    *(number(f"one.{type_id}", type_id, 1) for type_id in CODES),
    *(
        key(f"pair.{type_id}", ARRAY, array(type_id, 2, struct.pack(f"<2{code}", 1, 0)))
        for type_id, code in CODES.items()
    ),
    *(key(f"empty.{type_id}", ARRAY, array(type_id, 0)) for type_id in range(13)),
    number("negative.i32", I32, -5),
    number("negative.i64", I64, -5),
    number("lowest.i64", I64, -(2**63)),
    number("highest.u32", U32, 2**32 - 1),
    number("highest.u64", U64, 2**64 - 1),
    number("tenth.f32", F32, 0.1),
    number("tenth.f64", F64, 0.1),
    number("infinity", F32, float("-inf")),
    number("nan", F32, float("nan")),
    number("odd.rope.freq_base", U32, 10000),
    number("odd.sampling.top_k", U32, 40),
    key("text", STRING, string("né\0".encode())),
    key("not.utf8", STRING, string(b"\xff\xe4\xb8")),
    key("tokens", ARRAY, array(STRING, 3, string(b"") + string(b"a") + string(b"\x80"))),
    key(
        "nested",
        ARRAY,
        array(ARRAY, 3, array(U8, 2, b"\1\2") + array(STRING, 1, string(b"a")) + array(ARRAY, 0)),
    ),
]


def test_metadata_values(path):
    metadata = opened(path, pack(EVERY_KIND_OF_KEY)).metadata
    assert type(metadata) is dict
    for type_id, code in CODES.items():
        assert metadata[f"one.{type_id}"] == 1
        np.testing.assert_array_equal(
            metadata[f"pair.{type_id}"], np.array([1, 0], code), strict=True
        )
    assert metadata["negative.i32"] == metadata["negative.i64"] == -5
    assert (metadata["lowest.i64"], metadata["highest.u64"]) == (-(2**63), 2**64 - 1)
    assert (metadata["tenth.f32"], metadata["tenth.f64"]) == (float(np.float32(0.1)), 0.1)
    assert metadata["text"] == "né\0"
    assert metadata["not.utf8"].encode("utf-8", "surrogateescape") == b"\xff\xe4\xb8"
    assert metadata["tokens"] == ["", "a", "\udc80"]
    assert [list(item) for item in metadata["nested"]] == [[1, 2], ["a"], []]


def test_the_usual_numbers_are_plain_python(path):
    keys = [number("n", U32, 65536), number("eps", F32, 0.5), number("flag", BOOL, True)]
    n, eps, flag = opened(path, pack(keys)).metadata.values()
    assert (n * n, -n) == (2**32, -65536)
    assert (jnp.ones(1, jnp.bfloat16) + eps).dtype == jnp.bfloat16
    assert flag is True


@pytest.mark.parametrize("type_id", [U8, U32, I32, U64])
def test_integers_serve_as_shapes_and_static_arguments(path, type_id):
    n = opened(path, pack([number("n", type_id, 3)])).metadata["n"]
    assert jax.jit(lambda n: jnp.zeros((n, 2)), static_argnums=0)(n).shape == (3, 2)


@pytest.mark.parametrize("convert", [lambda file: file, dict], ids=["file", "dict"])
@pytest.mark.parametrize("alignment", [1, 32, 128])
def test_open_then_save_gives_the_same_bytes(path, tmp_path, alignment, convert):
    keys = [*EVERY_KIND_OF_KEY, number("general.alignment", U32, alignment)]
    entries = [
        ("x.weight", [32, 2, 2], 8, 136),
        ("x.scale", [2], 0, 8),
        ("x.input_scale", [1], 0, 4),
        ("q2", [64], 42, 18),
        ("fp8", [3, 2], 43, 6),
        ("empty", [4, 0], 1, 0),
        ("scalar", [], 26, 4),
        ("i64", [3], 27, 24),
        ("f64", [3], 28, 24),
    ]
    tensors, data = [], b""
    for name, dims, type_id, size in entries:
        tensors.append(tensor(name, dims, type_id, len(data)))
        data += bytes(range(1, size + 1)) + bytes(-size % alignment)
    file = opened(path, pack(keys, tensors, data, alignment=alignment))
    jg.save_gguf(tmp_path / "copy.gguf", convert(file), {**file.metadata})
    assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()


def test_an_alignment_that_is_no_power_of_two(path, tmp_path):
    tensors = [tensor("a", [8]), tensor("b", [8], offset=48)]
    data = bytes(48) + EIGHT_FLOATS + bytes(16)
    file = opened(path, pack([number("general.alignment", U32, 24)], tensors, data, alignment=24))
    assert file["b"].tolist() == list(range(8))
    jg.save_gguf(tmp_path / "copy.gguf", file)
    assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("version", [2, 3])
def test_versions(path, version):
    file = opened(path, pack([], [tensor("t", [4, 2])], EIGHT_FLOATS, version=version))
    assert file["t"].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("tail", [b"", bytes(28), b"signature" * 20], ids=len)
def test_tensors_in_any_order_and_any_ending(path, tail):
    tensors = [tensor("b", [1], offset=32), tensor("a", [8])]
    file = opened(path, pack([], tensors, EIGHT_FLOATS + struct.pack("<f", 9) + tail))
    assert (file["a"].tolist(), file["b"].tolist()) == (list(range(8)), [9])


def test_formats_newer_than_the_gguf_package(path):
    tensors = [tensor("q2", [64, 2], 42), tensor("fp8", [3], 43, offset=64)]
    q2_rows = 2 * (struct.pack("<e", 0.5) + bytes([0b11100100] * 16))
    file = opened(path, pack([], tensors, q2_rows.ljust(64, b"\0") + b"\x38\xc0\x7e"))
    assert jg.dequantize(file["q2"]).tolist() == [[-0.5, 0, 0.5, 1] * 16] * 2
    assert jg.dequantize(file["fp8"]).tolist() == [1, -2, 448]


@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize(
    ("dims", "type_id", "size", "cause"),
    [
        ([32], 1000, 64, "type id 1000"),
        ([32], 4, 64, "type id 4,"),
        ([48, 2], 8, 128, "not whole Q8_0 blocks"),
        ([128, 64], 42, 34 * 64, "2,304 bytes as Q2_0 .* 2,176; forks"),
        ([32, 64], 43, 33 * 64, "2,048 bytes as F8_E4M3 .* 2,112; forks"),
    ],
    ids=["unknown", "retired", "partial-block", "fork-42", "fork-43"],
)
def test_an_unreadable_tensor_spoils_only_itself(path, dims, type_id, size, cause, last):
    tensors = [
        tensor("bad", dims, type_id, 32 if last else 0),
        tensor("good", [8], offset=0 if last else size),
    ]
    data = EIGHT_FLOATS + bytes(size) if last else bytes(size) + EIGHT_FLOATS
    file = opened(path, pack([], tensors, data))
    assert "bad" in file
    assert file["good"].tolist() == list(range(8))
    with pytest.raises(jg.GGUFError, match=f"m.gguf: tensor 'bad' .*{cause}"):
        file["bad"]
    with pytest.raises(jg.GGUFError, match="tensor 'bad'"):
        jg.save_gguf(path, file)


def test_a_tensor_that_runs_into_the_next(path):
    file = opened(path, pack([], [tensor("a", [16]), tensor("b", [8], offset=32)], bytes(64)))
    with pytest.raises(jg.GGUFError, match=r"'a' takes 64 bytes .* give it 32"):
        file["a"]


@pytest.mark.parametrize(("type_id", "width"), [(0, 72), (42, 1024), (43, 288)])
def test_a_download_cut_off_at_any_byte(path, type_id, width):
    keys = [key("tokens", ARRAY, array(STRING, 2, string(b"ab") * 2)), number("n", U32, 1)]
    tensors = [tensor("a", [width], type_id), tensor("b", [width], type_id, offset=288)]
    whole = pack(keys, tensors, bytes(576))
    assert opened(path, whole)["b"].shape == (width,)
    for size in reversed(range(1, len(whole))):
        os.truncate(path, size)
        with pytest.raises(jg.GGUFError, match="truncated"):
            jg.open_gguf(path)


def nested(depth):
    return key("k", ARRAY, array(ARRAY, 1) * depth + array(U8, 0))


BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "HTML page": b"\n<!DOCTYPE html>\n<html><body>404</body></html>",
    "safetensors": string(b'{"__metadata__":{}}'),
    "ZIP archive": b"PK\x03\x04" + bytes(60),
    "GGML format": b"tjgg" + bytes(60),
    "starts with b'Entry no'": b"Entry not found",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1 ": b"GGUF" + struct.pack("<III", 1, 0, 0),
    "version 4 ": pack(version=4),
    "truncated.* table of tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "truncated.* the metadata": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60),
    "truncated.* key's name": pack([struct.pack("<Q", 2**63) + bytes(8)]),
    "truncated.* 'text'": pack([key("text", STRING, struct.pack("<Q", 2**64 - 1))]),
    "truncated.* 'token'": pack([key("token", ARRAY, array(STRING, 2, b"\xff" * 16))]),
    "truncated.* 'numbers'": pack([key("numbers", ARRAY, array(F64, 2**61))]),
    "truncated.* 'strings'": pack([key("strings", ARRAY, array(STRING, 2**40))]),
    "truncated.* 'arrays'": pack([key("arrays", ARRAY, array(ARRAY, 2**40))]),
    "truncated.* 'far'": pack([], [tensor("far", [8], offset=2**63)], bytes(32)),
    "truncated.* 'alien'": pack([], [tensor("alien", [8], 1000, 2**63)], bytes(32)),
    "truncated.* 'long'": pack([], [tensor("long", [2**40])], bytes(32)),
    "deeper than the limit of 16": pack([nested(5000)]),
    "unknown value type 13": pack([key("k", 13, bytes(8))]),
    "unknown value type 14": pack([key("k", ARRAY, array(14, 0))]),
    "key 'k' appears twice": pack([number("k", U8, 1)] * 2),
    "tensor 't' appears twice": pack([], [tensor("t", [8]), tensor("t", [4])], bytes(32)),
    "5 dimensions": pack([], [tensor("t", [1] * 5)], bytes(32)),
    "impossible shape": pack([], [tensor("t", [2**62, 2**62, 0])]),
    "offset 4, off": pack([], [tensor("t", [1], offset=4)], bytes(32)),
    "alignment must be .* not 0": pack([number("general.alignment", U32, 0)]),
    "alignment must be .* not 32.0": pack([number("general.alignment", F32, 32)]),
    "split.count must be": pack([key("split.count", STRING, string(b"2"))]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_path_and_the_cause(path, cause):
    with pytest.raises(jg.GGUFError, match=f"m.gguf: .*{cause}") as caught:
        opened(path, BAD_FILES[cause])
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    "start",
    [
        b"GGUF" + struct.pack("<IQQ", 3, 2**23, 0),
        b"GGUF" + struct.pack("<IQQ", 3, 0, 2**23),
        pack([key("k", STRING, struct.pack("<Q", 2**28))]),
        pack([key("k", ARRAY, array(U8, 2**28))]),
        pack([key("k", ARRAY, array(STRING, 2**23))]),
        pack([key("k", ARRAY, array(ARRAY, 2**23))]),
    ],
    ids=["tensors", "keys", "string", "numbers", "strings", "arrays"],
)
def test_a_count_that_fits_a_large_file_still_meets_the_limits(path, start):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(2**29)
    tracemalloc.start()
    try:
        with pytest.raises(jg.GGUFError, match="past the limit"):
            jg.open_gguf(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_random_damage_raises_nothing_but_gguf_error(path):
    whole = pack(EVERY_KIND_OF_KEY[-4:], [tensor("x.weight", [32, 2], 8)], bytes(96))
    rng = np.random.default_rng(0)
    refused = 0
    for _ in range(500):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(len(whole))] = rng.choice([0, 1, 9, 27, 43, 255])
        try:
            dict(opened(path, damaged.tobytes()))
        except jg.GGUFError:
            refused += 1
    assert 100 < refused < 400


def test_a_missing_file(path):
    with pytest.raises(FileNotFoundError, match=r"m\.gguf"):
        jg.open_gguf(path)
