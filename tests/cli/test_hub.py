"""Naming a model on the Hugging Face Hub, with a folder in place of the repository."""

import gguf
import huggingface_hub
import numpy as np
import pytest
from command import assert_fails, invoke, result

SPLIT = "BF16/m-BF16-0000{}-of-00002.gguf"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The repository's folder. Each file is linked into a snapshot once it has been asked for."""
    folder = tmp_path / "o" / "r" / "main"
    for name in ("m-Q4_K_M", "m.q8_0", "m-IQ4_XS", "mmproj-Q8_0", "BF16/m-BF16", "../old/m-Q4_0"):
        path = folder / f"{name}.gguf"
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, name, split_max_tensors=int("BF16" in name))
        for tensor in "ab":
            writer.add_tensor(tensor, np.zeros(8, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def download(repository, name, revision):
        link = tmp_path / "snapshot" / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to((tmp_path / repository / (revision or "main") / name).resolve(strict=True))
        return str(link)

    def list_files(repository, revision):
        root = tmp_path / repository / (revision or "main")
        return [str(path.relative_to(root)) for path in root.rglob("*")]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    return folder


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-m hf://o/r/m-IQ4_XS.gguf", "m-IQ4_XS"),
        ("-hf o/r -hff m-IQ4_XS.gguf", "m-IQ4_XS"),
        ("-hf o/r", "m-Q4_K_M"),
        ("-hf o/r:Q8_0", "m.q8_0"),
        ("-m hf://o/r:q8_0", "m.q8_0"),
        ("-hf o/r@old", "../old/m-Q4_0"),
        ("-m hf://o/r@old/m-Q4_0.gguf", "../old/m-Q4_0"),
        ("-hf o/r:BF16", "BF16/m-BF16"),
        (f"-m hf://o/r/{SPLIT.format(2)}", "BF16/m-BF16"),
    ],
)
def test_the_named_model_is_fetched_whole(hub, arguments, expected):
    report = result("info", *arguments.split())
    assert report["metadata"]["general.architecture"] == expected
    assert [tensor["name"] for tensor in report["tensors"]] == ["a", "b"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("-hf o/r:Q4_XS", 1, f"o/r has no Q4_XS files: name one of {SPLIT.format(1)}, m-IQ4_XS"),
        ("-hf o/empty", 1, "o/empty has no GGUF file"),
        ("-m hf://o/r/absent.gguf", 1, "could not download o/r: "),
        ("-m o/r/m-IQ4_XS.gguf", 1, "No such file or directory: 'o/r/m-IQ4_XS.gguf'"),
        ("-hff m-IQ4_XS.gguf", 1, "--hf-file needs --hf-repo"),
        ("-m a.gguf -hf o/r", 2, "not allowed with"),
    ],
)
def test_errors_name_the_cause(hub, arguments, status, message):
    assert_fails(invoke("info", *arguments.split()), status, message)


def test_two_candidates_are_not_guessed_between(hub):
    (hub / "other-Q4_K_M.gguf").touch()
    message = "2 Q4_K_M files: name one of m-Q4_K_M.gguf, other-Q4_K_M.gguf"
    assert_fails(invoke("info", "-hf", "o/r"), 1, message)


def test_files_that_go_with_a_model_are_not_taken_for_it(hub):
    drafts = [f"{kind}-m-Q4_K_M" for kind in ("mtp", "eagle3", "dflash", "dspark", "m-eagle3")]
    for name in [*drafts, "imatrix", "m.imatrix"]:
        for folder in (hub, hub.with_name("old")):
            (folder / f"{name}.gguf").touch()
    (hub / "m-IQ4_XS.gguf").rename(hub / "m-imatrix-IQ4_XS.gguf")
    for name, expected in {
        "o/r": "m-Q4_K_M",
        "o/r@old": "../old/m-Q4_0",
        "o/r:IQ4_XS": "m-IQ4_XS",
    }.items():
        assert result("info", "-hf", name)["metadata"]["general.architecture"] == expected
