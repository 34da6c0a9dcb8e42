"""The benchmarks of whole models, on tiny ones."""

import json
import shutil

import pytest

from benchmarks import model_files, models, training
from benchmarks.model_shapes import _decoder


@pytest.mark.parametrize(("part", "kibibytes"), [("speed", 128 * 4096), ("depth", 68 * 8320)])
def test_the_cache_is_that_of_the_longest_test(part, kibibytes):
    assert models.RUNS[part].cache_bytes(model_files.MODELS["llama-3-8b"]) == 1024 * kibibytes


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-bench"), reason="llama-bench is not on PATH")
def test_every_row_is_printed_and_saved(tmp_path, monkeypatch, capsys):
    tiny = model_files.Model("llama", 1, 512, _decoder(256, 256, (2, 1, 128), 64, 1e4, 1e-5))
    monkeypatch.setitem(model_files.MODELS, "llama-3-8b", tiny)
    for part, run in models.RUNS.items():
        short = run._replace(prompt=run.prompt // 512, generated=2, depth=run.depth // 512)
        monkeypatch.setitem(models.RUNS, part, short)
    saved = tmp_path / "results.json"
    options = f"--models llama-3-8b --llama-bench llama-bench --folder {tmp_path} --json {saved}"
    models.main(options.split())

    timed = [result for result in json.loads(saved.read_text()) if result["unit"] != "GB"]
    shared = ["pp8", "tg2", "tg2 @ d16, Q8_0 cache"]
    alone = ["tg2 x 16 sequences", "first token, cold", "first token, warm"]
    assert [r["test"] for r in timed if r["program"] == "jaxggml"] == shared + alone
    assert [r["test"] for r in timed if r["program"] == "llama.cpp"] == shared
    printed = capsys.readouterr().out
    assert all(f"{r['test']} | {r['program']} | {r['value']:,.2f}" in printed for r in timed)


@pytest.mark.slow
def test_the_training_benchmark(tmp_path, capsys):
    options = f"--only smollm2.*remat --layers 2 --tokens 64 --steps 1 --json {tmp_path}/out.json"
    training.main(options.split())
    (result,) = json.loads((tmp_path / "out.json").read_text())
    assert 0 < result["planned_gb"] < 1
    assert result["losses"][-1] < result["losses"][0]
    assert (
        f"remat | {result['device']} | {result['tokens_per_second']:,.2f}"
        in capsys.readouterr().out
    )
