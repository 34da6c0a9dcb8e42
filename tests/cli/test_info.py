import struct

import numpy as np
import pytest
from cases import weights
from command import assert_fails, invoke, result

from jaxggml import save_gguf

METADATA = {
    "general.architecture": "unheard-of",
    "text": "é\x1b[2J\n" + "x" * 100,
    "broken\n": "\udcff",
    "epsilon": 1e-5,
    "big": np.uint64(2**63),
    "limits": np.float32([1, np.inf]),
    "nested": [["a"], list("bcdef")],
}


@pytest.fixture
def path(tmp_path):
    tensors = {
        "a.weight": weights("Q4_K", (3, 256))[0],
        "b.weight": weights("Q4_K", (2, 1, 512))[0],
        "numbers": np.zeros(8, np.int32),
    }
    save_gguf(tmp_path / "model.gguf", tensors, METADATA)
    return tmp_path / "model.gguf"


def lines(*arguments):
    status, out, err = invoke("info", *arguments)
    assert (status, err) == (0, "")
    return [" ".join(line.split()) for line in out.splitlines()]


def test_each_key_and_type_takes_one_line(path):
    assert lines("-m", path) == [
        "general.architecture 'unheard-of'",
        rf"text 'é\x1b[2J\n{'x' * 54}'... (106 characters)",
        r"broken\n '\udcff'",
        "epsilon 1e-05",
        f"big {2**63}",
        "limits [1.0, inf]",
        "nested [['a'], ['b', 'c', 'd', 'e', ...] (5 items)]",
        "",
        "type tensors values bytes bits/value",
        "I32 1 8 32 32.00",
        "Q4_K 2 1,792 1,008 4.50",
        "all 3 1,800 1,040 4.62",
    ]
    assert "b.weight Q4_K (2, 1, 512) 576" in lines("-m", path, "--tensors")


def test_json_holds_every_value_whole(path):
    report = result("info", "-m", path)
    assert report["metadata"] == METADATA | {"epsilon": np.float32(1e-5), "limits": [1, "inf"]}
    assert report["types"]["Q4_K"] == {"tensors": 2, "values": 1792, "bytes": 1008}
    first = {"name": "a.weight", "type": "Q4_K", "shape": [3, 256], "bytes": 432, "problem": None}
    assert report["tensors"][0] == first


def test_a_tensor_of_unknown_type_is_listed(path):
    known, unknown = (b"numbers" + struct.pack("<IQI", 1, 8, type_id) for type_id in (26, 77))
    path.write_bytes(path.read_bytes().replace(known, unknown))
    shown = lines("-m", path)
    assert "id 77 1 8 ? ?" in shown
    assert shown[-1].startswith("unreadable: numbers has type id 77")


def test_an_empty_file_has_a_total(tmp_path):
    save_gguf(tmp_path / "empty.gguf", {})
    assert lines("-m", tmp_path / "empty.gguf")[-1] == "all 0 0 0 ?"


def test_another_kind_of_file_is_an_error():
    assert_fails(invoke("info", "-m", __file__), 1, "test_info.py: not a GGUF file")
