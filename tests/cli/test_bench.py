from types import SimpleNamespace

import pytest
from command import assert_fails, invoke, result
from tiny_llama import random_model, write_model

from jaxggml._cli import bench
from jaxggml.models import Engine
from jaxggml.models._engine import programs


@pytest.fixture
def path(tmp_path):
    """A model with no vocabulary, whose context is shorter than the tests' depth."""
    tensors, metadata = random_model(head_size=32)
    metadata = {key: value for key, value in metadata.items() if "tokenizer" not in key}
    bare = {"tokenizer.ggml.model": "none", "llama.vocab_size": 261, "llama.context_length": 8}
    write_model(tmp_path / "model.gguf", tensors, metadata | bare)
    return tmp_path / "model.gguf"


@pytest.fixture
def clock(monkeypatch):
    """It takes a second for each token that the host has waited for, and 1,000 to compile."""
    clock = SimpleNamespace(now=0, shapes=set(), perf_counter=lambda: clock.now)

    def ticking(program):
        def run(weights, layers, history, batch, features=None, steps=1):
            shape = program, batch.tokens.shape, batch.sequences.shape
            costs.append(
                steps * int(batch.sequences[:, 1].sum()) + 1000 * (shape not in clock.shapes)
            )
            clock.shapes.add(shape)
            return program(weights, layers, history, batch, *[features, steps] * bool(features))

        return run

    def receive(engine, leave):
        while len(costs) > leave:
            clock.now += costs.pop(0)
        real_receive(engine, leave)

    costs, real_receive = [], Engine._receive
    monkeypatch.setattr(bench, "time", clock)
    monkeypatch.setattr(Engine, "_receive", receive)
    for name in ("forward", "decode"):
        monkeypatch.setattr(programs, name, ticking(getattr(programs, name)))


def test_only_the_tokens_of_a_test_are_timed(path, clock):
    options = "-p 5,7 -n 8 -d 20 -np 3 -r 2 -ctk q8_0"
    rows = result("bench", "-m", path, *options.split())
    keys = ("n_prompt", "n_gen", "n_depth", "n_parallel", "type_k", "type_v", "samples_ts")
    assert [tuple(row[key] for key in keys) for row in rows] == [
        (*sizes, 20, 3, "q8_0", "f16", [1, 1]) for sizes in [(5, 0), (7, 0), (0, 8)]
    ]
    assert rows[0]["avg_ns"] == 3 * (5 + 4) * 1e9  # The depth's last page is not whole.


def test_a_workload_counts_its_replies_and_times_its_prompts_too(path, clock):
    (row,) = result("bench", "-m", path, *["-p", "12", "-n", "9", "--requests", "3", "-r", "1"])
    assert row["prompt_tokens"] != 3 * 12
    assert row["avg_ts"] == pytest.approx(3 * 9 / (row["prompt_tokens"] + 3 * 8))


def test_the_table_has_a_row_for_each_test(path):
    status, out, _ = invoke("bench", "-m", path, "-p", 4, "-n", 0, "-d", "0,0", "-r", 1)
    header, *rows = map(str.split, out.splitlines())
    assert (status, header) == (0, ["test", "sequences", "tokens/s"])
    assert [(row[:2], row[3:]) for row in rows] == [(["pp4", "1"], ["±", "0.00"])] * 2
    assert float(rows[0][2]) > 0


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("bench -p 0 -n 0", 1, "nothing to measure"),
        ("bench -p 4,x", 2, "--n-prompt: invalid counts value: '4,x'"),
        ("bench -np 0", 2, "--parallel: 0 is not between 1"),
        ("bench --requests 2 -n 0", 1, "--requests needs -p and -n above 0"),
        ("bench -r 0", 2, "--repetitions: 0 is not between 1"),
        ("generate a", 1, "generate needs a vocabulary, and the model file has none"),
    ],
)
def test_errors_are_one_line(path, arguments, status, message):
    assert_fails(invoke(*arguments.split(), "-m", path), status, message)
