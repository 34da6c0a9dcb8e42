"""Reading well-formed files, written by the `gguf` package."""

import gc
import time

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxggml as jg
from jaxggml.testing._blocks import decode, random_blocks

FORMATS = [qtype for qtype in jg.QType if qtype.is_quantized]
KNOWN_TO_GGUF = [q for q in FORMATS if q.name in gguf.GGMLQuantizationType.__members__]
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(path, tensors, alignment=None, **options):
    """Tensors of uint8 are Q8_0 blocks."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, data in tensors.items():
        writer.add_tensor(name, data, raw_dtype=Q8_0 if data.dtype == np.uint8 else None)
    finish(writer)
    return path


def blocks(*shape, seed=0):
    return random_blocks(jg.QType.Q8_0, shape, seed)


def test_quantized_tensors_hold_the_files_bytes(tmp_path):
    stored = {qtype: random_blocks(qtype, (2, 3, 256)) for qtype in KNOWN_TO_GGUF}
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    for qtype, data in stored.items():
        writer.add_tensor(qtype.name, data, raw_dtype=gguf.GGMLQuantizationType[qtype.name])
    finish(writer)

    file = jg.open_gguf(tmp_path / "m.gguf")
    assert list(file) == [qtype.name for qtype in stored]
    for qtype, data in stored.items():
        w = file[qtype.name]
        assert (w.qtype, w.shape, w.scale) == (qtype, (2, 3, 256), None)
        assert w.data.devices() == jnp.zeros(1).devices()
        np.testing.assert_array_equal(w.data, data)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8", "int16", "int32"])
def test_plain_tensors_are_jax_arrays(tmp_path, dtype):
    values = np.arange(-12, 12).reshape(2, 3, 4).astype(dtype)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    if dtype == "bfloat16":
        writer.add_tensor("t", values.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    else:
        writer.add_tensor("t", values)
    finish(writer)

    loaded = jg.open_gguf(tmp_path / "m.gguf")["t"]
    assert isinstance(loaded, jax.Array)
    assert loaded.devices() == jnp.zeros(1).devices()
    np.testing.assert_array_equal(np.asarray(loaded), values, strict=True)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("values", [np.array([2**40 + 1, -3]), np.array([1 + 2**-40, 1e300])])
def test_64_bit_tensors_are_never_narrowed(tmp_path, values, x64):
    with jax.enable_x64(x64):
        loaded = jg.open_gguf(write(tmp_path / "m.gguf", {"t": values}))["t"]
        assert isinstance(loaded, jax.Array if x64 else np.ndarray)
        np.testing.assert_array_equal(np.asarray(loaded), values, strict=True)


@pytest.mark.parametrize("alignment", [1, 8, None, 64, 4096])
def test_any_alignment(tmp_path, alignment):
    tensors = {"odd": np.arange(3, dtype=np.int8), "w": blocks(1, 32), "f": np.float32([1, 2, 3])}
    file = jg.open_gguf(write(tmp_path / "m.gguf", tensors, alignment))
    np.testing.assert_array_equal(file["odd"], tensors["odd"])
    np.testing.assert_array_equal(file["w"].data, tensors["w"])
    np.testing.assert_array_equal(file["f"], tensors["f"])


def test_no_tensors(tmp_path):
    file = jg.open_gguf(write(tmp_path / "m.gguf", {}))
    assert list(file) == []
    assert file.metadata == {"general.architecture": "llama"}


@pytest.mark.parametrize("as_path", [str, lambda path: path], ids=["str", "PathLike"])
def test_non_ascii_names_and_paths(tmp_path, as_path):
    path = write(tmp_path / "模型 é.gguf", {"权重.🦙": np.float32([7])})
    assert jg.open_gguf(as_path(path))["权重.🦙"].tolist() == [7]


def test_is_a_mapping(tmp_path):
    file = jg.open_gguf(write(tmp_path / "m.gguf", {"b": np.float32([1]), "a": blocks(1, 32)}))
    assert isinstance(file, jg.GGUFFile)
    assert (list(file), len(file), "a" in file, "c" in file) == (["b", "a"], 2, True, False)
    assert file.get("c") is None
    with pytest.raises(KeyError, match="'c'"):
        file["c"]


@pytest.mark.parametrize("alignment", [None, 64])
@pytest.mark.parametrize("longer", [True, False], ids=["rewritten", "cut"])
def test_writing_to_an_open_file_changes_no_array(tmp_path, alignment, longer):
    path = write(tmp_path / "m.gguf", {"t": np.ones(4096, np.float32)}, alignment)
    file = jg.open_gguf(path)
    loaded = file["t"]
    path.write_bytes(bytes(path.stat().st_size + 1 if longer else 0))
    assert loaded.tolist() == [1] * 4096
    with pytest.raises(jg.GGUFError, match="has changed since it was opened"):
        file["t"]


def test_mapped_tensors_stay_in_the_file_on_cpu(tmp_path):
    path = write(tmp_path / "m.gguf", {"w": blocks(4, 64)}, alignment=64)
    file = jg.open_gguf(path, mmap=True)
    with jax.default_device(jax.devices("cpu")[0]):
        first, second = file["w"].data, file["w"].data
    assert first.unsafe_buffer_pointer() == second.unsafe_buffer_pointer()
    np.testing.assert_array_equal(first, blocks(4, 64))


def test_a_large_tensor_is_whole_at_either_alignment(tmp_path):
    values = np.arange(2**22 + 8, dtype=np.int32)
    file = jg.open_gguf(write(tmp_path / "m.gguf", {"a": values, "b": values}))
    assert np.array_equal(file["a"], values)
    assert np.array_equal(file["b"], values)


def test_tensors_outlive_their_file(tmp_path):
    path = write(tmp_path / "m.gguf", {"t": np.float32([1, 2])}, alignment=64)
    loaded = jg.open_gguf(path)["t"]
    path.unlink()
    gc.collect()
    assert loaded.tolist() == [1, 2]


def test_donating_a_tensor_leaves_the_file_alone(tmp_path):
    file = jg.open_gguf(write(tmp_path / "m.gguf", {"t": np.ones(64, np.float32)}, alignment=64))
    assert jax.jit(lambda t: t + 1, donate_argnums=0)(file["t"]).tolist() == [2] * 64
    assert file["t"].tolist() == [1] * 64


def test_lookup_under_jit(tmp_path):
    file = jg.open_gguf(write(tmp_path / "m.gguf", {"t": np.float32([1, 2])}))
    assert jax.jit(lambda x: x * file["t"])(3.0).tolist() == [3, 6]


def test_a_large_vocabulary_opens_in_under_a_second(tmp_path):
    tokens = [f"Ġtoken{i}" for i in range(151_936)]
    merges = [f"Ġtok en{i}" for i in range(151_387)]
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_token_list(tokens)
    writer.add_token_merges(merges)
    writer.add_token_types([1] * len(tokens))
    finish(writer)

    start = time.thread_time()
    metadata = jg.open_gguf(tmp_path / "m.gguf").metadata
    assert time.thread_time() - start < 1
    assert metadata["tokenizer.ggml.tokens"] == tokens
    assert metadata["tokenizer.ggml.merges"] == merges


@pytest.mark.parametrize(
    ("shape", "scale"),
    [((4, 32), [0.5]), ((3, 4, 32), [0.5, 2, -3]), ((3, 4, 32), [0.5]), ((32,), [0.5])],
    ids=["matrix", "per-expert", "one-for-all-experts", "vector"],
)
def test_a_weight_carries_its_scale(tmp_path, shape, scale):
    data, scale = blocks(*shape), np.float32(scale)
    tensors = {"x.scale": scale, "x.weight": data, "x.input_scale": np.float32([9])}
    file = jg.open_gguf(write(tmp_path / "m.gguf", tensors))

    assert list(file) == ["x.weight", "x.input_scale"]
    assert "x.scale" not in file
    assert file["x.input_scale"].tolist() == [9]
    expected = decode(data, jg.QType.Q8_0) * scale.reshape(-1, *[1] * (len(shape) - 1))
    np.testing.assert_allclose(jg.dequantize(file["x.weight"]), expected, rtol=1e-6)


@pytest.mark.parametrize(("shape", "scale"), [((2, 3), [1e6]), ((2, 2, 3), [2, -3])])
def test_a_scale_multiplies_float_weights_too(tmp_path, shape, scale):
    tensors = {"x.weight": np.full(shape, 3, np.float16), "x.scale": np.float32(scale)}
    file = jg.open_gguf(write(tmp_path / "m.gguf", tensors))
    assert list(file) == ["x.weight"]
    expected = 3 * np.reshape(scale, (-1, *[1] * (len(shape) - 1))) * np.ones(shape)
    np.testing.assert_array_equal(file["x.weight"], expected)


def test_what_can_be_no_floats_scale_is_an_ordinary_tensor(tmp_path):
    weight = np.ones((2, 3), np.float32)
    tensors = {"x.weight": weight, "x.scale": np.float32([2, 3, 4]), "y.scale": np.float32([3])}
    file = jg.open_gguf(write(tmp_path / "m.gguf", tensors))
    assert {n: t.tolist() for n, t in file.items()} == {n: t.tolist() for n, t in tensors.items()}


@pytest.mark.parametrize("scale", [np.float32([1, 2]), np.int32([2])], ids=["shape", "type"])
def test_a_scale_that_does_not_fit_is_never_ignored(tmp_path, scale):
    file = jg.open_gguf(write(tmp_path / "m.gguf", {"x.weight": blocks(4, 32), "x.scale": scale}))
    np.testing.assert_array_equal(file["x.scale"], scale)
    with pytest.raises(jg.GGUFError, match=r"'x.weight' .*scale 'x.scale'"):
        file["x.weight"]


SPLIT_TENSORS = {"a": np.float32([1, 2]), "x.weight": blocks(2, 32), "x.scale": np.float32([4])}


@pytest.fixture
def shards(tmp_path):
    """Four files: the metadata, then one tensor each."""
    write(tmp_path / "m.gguf", SPLIT_TENSORS, split_max_tensors=1, small_first_shard=True)
    return [tmp_path / f"m-0000{number}-of-00004.gguf" for number in (1, 2, 3, 4)]


@pytest.mark.parametrize("index", range(4))
def test_any_shard_opens_the_whole_model(shards, index):
    file = jg.open_gguf(shards[index])
    assert file.metadata["general.architecture"] == "llama"
    assert list(file) == ["a", "x.weight"]
    assert file["a"].tolist() == [1, 2]
    np.testing.assert_array_equal(file["x.weight"].data, SPLIT_TENSORS["x.weight"])
    assert file["x.weight"].scale.tolist() == [[4]]


def test_shards_may_be_links_to_files_of_other_names(shards):
    (renamed := shards[0].parent / "elsewhere" / "model.gguf").parent.mkdir()
    renamed.symlink_to(f"../{shards[1].name}")
    for number, shard in enumerate(shards):
        shard.symlink_to(shard.rename(shard.with_name(f"blob{number}")))
    assert list(jg.open_gguf(shards[2])) == list(jg.open_gguf(renamed)) == ["a", "x.weight"]


@pytest.mark.parametrize("missing", [0, 3])
def test_a_missing_shard_is_named(shards, missing):
    shards[missing].unlink()
    with pytest.raises(jg.GGUFError, match=f"{shards[missing].name} is missing"):
        jg.open_gguf(shards[1])


def test_a_renamed_shard_is_not_taken_for_the_model(shards):
    with pytest.raises(jg.GGUFError, match="one of 4 shards"):
        jg.open_gguf(shards[0].rename(shards[0].with_name("model.gguf")))


def test_a_shard_under_anothers_name(shards):
    shards[2].write_bytes(shards[1].read_bytes())
    with pytest.raises(jg.GGUFError, match="not shard 3 of 4"):
        jg.open_gguf(shards[0])


def test_a_tensor_in_two_shards(shards, tmp_path):
    reordered = dict(reversed(SPLIT_TENSORS.items()))
    write(tmp_path / "n.gguf", reordered, split_max_tensors=1, small_first_shard=True)
    (tmp_path / "n-00002-of-00004.gguf").replace(shards[1])
    with pytest.raises(jg.GGUFError, match=r"'x.scale' is also in .*00002"):
        jg.open_gguf(shards[0])


def test_a_shard_from_a_model_with_more_tensors(shards, tmp_path):
    more = {f"t{i}": np.float32([i]) for i in range(6)}
    write(tmp_path / "n.gguf", more, split_max_tensors=2, small_first_shard=True)
    (tmp_path / "n-00002-of-00004.gguf").replace(shards[1])
    with pytest.raises(jg.GGUFError, match="has 3 tensors, but its shards hold 4"):
        jg.open_gguf(shards[0])


def test_a_split_model_is_saved_as_one_file(shards, tmp_path):
    jg.save_gguf(tmp_path / "one.gguf", jg.open_gguf(shards[2]))
    whole = write(tmp_path / "whole.gguf", SPLIT_TENSORS)
    assert (tmp_path / "one.gguf").read_bytes() == whole.read_bytes()
