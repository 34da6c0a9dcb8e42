import functools
import io
import itertools
import json
import os
import re
import signal
import subprocess
import sys
from subprocess import PIPE

import jax
import pytest
from cases import CACHE_TYPES
from command import assert_fails, invoke
from tiny_llama import (
    CHATML,
    byte_level_vocabulary,
    random_granite,
    random_model,
    reference_greedy,
    sentencepiece_vocabulary,
    write_model,
)

from jaxggml._cli import compiled
from jaxggml.models import Tokenizer

GREEDY = ("--temp", "0", "--precision", "highest")
START, END = 259, 260


@pytest.fixture
def run(tmp_path):
    """Runs `generate` on `tmp_path/model.gguf`: (status, stdout, stderr)."""
    return functools.partial(invoke, "generate", "-m", tmp_path / "model.gguf")


@pytest.fixture
def model(tmp_path):
    """Writes a model with a chat template, and returns its tensors and metadata."""
    tensors, metadata = random_model(tied=False)
    tensors["output.weight"][257:] = 0  # No end token ever wins.
    metadata["tokenizer.chat_template"] = CHATML
    write_model(tmp_path / "model.gguf", tensors, metadata)
    return tensors, metadata


def reference_text(tensors, metadata, prompt, count, **options):
    tokens = reference_greedy(tensors, metadata, prompt, count, **options)
    return Tokenizer(metadata).decode(tokens) + "\n"


def write_chain(path, vocabulary, successors):
    """Writes a model that follows each key of `successors` with its value."""
    tensors, metadata = random_model(tied=False, vocabulary=vocabulary)
    for name in tensors:
        tensors[name][:] = "norm" in name
    for axis, (token, successor) in enumerate(successors.items()):
        tensors["token_embd.weight"][token, axis] = tensors["output.weight"][successor, axis] = 9
    write_model(path, tensors, metadata)


def test_chat_uses_the_files_template(run, model):
    prompt = [START, *b"system\nS", END, 10, START, *b"user\nU", END, 10, START, *b"assistant\n"]
    expected = reference_text(*model, prompt, 12)
    assert run(*GREEDY, "-n", "12", "-sys", "S", "U") == (0, expected, "")


def test_no_conversation_continues_the_prompt(run, model):
    expected = reference_text(*model, b"a</s>", 12)
    assert run(*GREEDY, "-n", "12", "-no-cnv", "a</s>") == (0, expected, "")


def test_a_model_with_experts_runs(run, tmp_path):
    tensors, metadata = random_granite(tied=False)
    tensors["output.weight"][257:] = 0
    write_model(tmp_path / "model.gguf", tensors, metadata)
    expected = reference_text(tensors, metadata, b"abcde", 12)
    assert run(*GREEDY, "-n", "12", "abcde") == (0, expected, "")


def test_each_cache_flag_sets_its_own_type(run, tmp_path):
    tensors, metadata = random_model(head_size=32, tied=False)
    tensors["output.weight"][257:] = 0
    write_model(tmp_path / "model.gguf", tensors, metadata)
    keys, values = (
        reference_text(tensors, metadata, b"abcde", 30, cache_types=types)
        for types in [("Q4_0", None), (None, "Q4_0")]
    )
    assert keys != values
    assert run(*GREEDY, "-n", "30", "-ctk", "Q4_0", "abcde") == (0, keys, "")
    assert run(*GREEDY, "-n", "30", "--cache-type-v", "q4_0", "abcde") == (0, values, "")


def test_the_help_lists_every_cache_type(run):
    assert ", ".join(CACHE_TYPES).lower() in " ".join(run("--help")[1].split())


def test_a_full_context_is_reported(run, model):
    note = "jaxggml: stopped: the context of 9 tokens is full\n"
    expected = reference_text(*model, b"abcde", 4)
    assert run(*GREEDY, "-c", "9", "-no-cnv", "abcde") == (0, expected, note)


def test_only_a_seed_repeats_the_text(run, model):
    arguments = ("--precision", "highest", "-no-cnv", "-n", "30", "abcde")
    assert run("--seed", "3", *arguments) == run("--seed", "3", *arguments)
    assert len({run(*arguments) for _ in range(4)}) > 1


@pytest.mark.parametrize("cut", [("--top-k", 1), ("--top-p", 0), ("--min-p", 1)])
def test_each_cut_can_leave_only_the_likeliest_token(run, model, cut):
    arguments = ("--precision", "highest", "--temp", 2, "-no-cnv", "-n", 30, *cut, "abcde")
    assert run(*arguments) == (0, reference_text(*model, b"abcde", 30), "")


@pytest.mark.parametrize("saved", ["é\nb".encode(), "é\nb\n".encode(), "\ufeffé\r\nb\r\n".encode()])
def test_a_prompt_can_come_from_a_file(run, model, tmp_path, saved):
    (tmp_path / "prompt.txt").write_bytes(saved)
    out = run("-no-cnv", "-n", 0, "--json", "-f", tmp_path / "prompt.txt")[1]
    assert json.loads(out)["prompt_tokens"] == list("é\nb".encode())


@pytest.mark.parametrize(("flag", "value", "stop"), [("-n", 4, "limit"), ("-c", 9, "context")])
def test_json_says_why_the_text_stopped(run, model, flag, value, stop):
    status, out, err = run(*GREEDY, flag, value, "-s", 3, "--json", "-no-cnv", "abcde")
    assert (status, err) == (0, "")
    assert json.loads(out) == {
        "text": reference_text(*model, b"abcde", 4).removesuffix("\n"),
        "stop": stop,
        "seed": 3,
        "tokens": reference_greedy(*model, b"abcde", 4),
        "prompt_tokens": list(b"abcde"),
    }


def test_a_file_without_a_template_runs_until_its_end_token(run, tmp_path):
    chain = [*"a🦙".encode(), END, ord("z")]
    vocabulary = byte_level_vocabulary(["h i"])
    write_chain(tmp_path / "model.gguf", vocabulary, dict(itertools.pairwise(chain)))
    assert run("a") == (0, "🦙\n", "")
    assert json.loads(run("--json", "a")[1])["stop"] == "end"
    assert "needs a chat template" in run("-sys", "S", "a")[2]


def test_a_sentencepiece_reply_starts_without_a_space(run, tmp_path):
    vocabulary = sentencepiece_vocabulary({"]": -1, "▁Good": -2, "▁day": -3})
    vocabulary["tokenizer.chat_template"] = "[{{ messages[0].content }}]"
    write_chain(tmp_path / "model.gguf", vocabulary, {259: 260, 260: 261, 261: 2})
    assert run("a") == (0, "Good day\n", "")
    assert run("-no-cnv", "[a]") == (0, " Good day\n", "")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-m", "absent.gguf", "a"], 1, "absent.gguf"),
        (["-m", __file__, "a"], 1, "test_generate.py"),
        (["a" * 200], 1, "219 tokens leaves no room in a context of 128"),
        (["-no-cnv", ""], 1, "the prompt is empty"),
        (["--temp", "nan", "a"], 2, "--temp: nan is not between"),
        (["-n", "-2", "a"], 2, "--n-predict: -2 is not between"),
        (["-c", "many", "a"], 2, "--ctx-size: invalid number"),
        (["-no-cnv", "-sys", "S", "a"], 2, "not allowed with"),
        (["-ctk", "q4_k", "a"], 2, "--cache-type-k: invalid choice"),
        (["-ctv", "q8_0", "a"], 1, "a Q8_0 cache needs heads of a multiple of 32 values, but"),
        (["caf\udce9"], 2, "not valid UTF-8"),
        (["--top-p", "1.5", "a"], 2, "--top-p: 1.5 is not between 0 and 1"),
        (["-f", sys.executable], 2, "is not UTF-8 at byte"),
        (["-f", __file__, "a"], 2, "not allowed with"),
        ([], 2, "one of the arguments prompt -f/--file -i/--interactive --requests is required"),
        (["-i", "--json"], 1, "--interactive takes neither"),
        (["--stop", "", "a"], 1, "a stop string must not be empty"),
        (["--draft-max", "3", "a"], 1, "needs a draft"),
    ],
)
def test_errors_are_one_line(run, model, arguments, status, message):
    assert_fails(run(*arguments), status, message)


def test_only_info_works_without_the_extra(tmp_path, model):
    program = (
        "import sys\n"
        "for name in 'tokenizers', 'jinja2', 'huggingface_hub', 'safetensors', 'tqdm':\n"
        "    sys.modules[name] = None\n"
        "from jaxggml._cli import main\n"
        "assert main(['info', '-m', sys.argv[1]]) == 0\n"
        "assert main(['generate', 'a']) == 1"
    )
    command = [sys.executable, "-c", program, tmp_path / "model.gguf"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "llama.block_count" in process.stdout
    assert "jaxggml[generate]" in process.stderr.splitlines()[-1]


def test_a_second_start_compiles_nothing(tmp_path, model):
    command = [sys.executable, "-m", "jaxggml", "generate", "-m", tmp_path / "model.gguf"]
    environment = {name: value for name, value in os.environ.items() if "_CACHE" not in name}
    environment |= {"JAX_PLATFORMS": "cpu", "HF_HOME": tmp_path}

    def start():
        process = subprocess.run(
            [*command, *GREEDY, "-n", "2", "a"], env=environment, capture_output=True, check=True
        )
        assert process.stderr == b""
        programs = (tmp_path / "assets" / "jaxggml" / "compiled").glob("*-cache")
        return process.stdout, {path: path.stat().st_mtime_ns for path in programs}

    text, programs = start()
    assert len(programs) >= 2
    assert start() == (text, programs)
    for length, path in enumerate(programs):  # As after a full disk.
        path.write_bytes(path.read_bytes()[: 9 * length])
    again, rewritten = start()
    assert (again, rewritten.keys()) == (text, programs.keys())
    assert all(path.stat().st_size > 9 * len(programs) for path in programs)


def test_the_least_recently_used_programs_go_first(tmp_path, monkeypatch):
    monkeypatch.setattr(compiled, "MOST_BYTES", 25)
    monkeypatch.setattr(compiled, "_is_whole", lambda entry: True)
    for name, used in {"a": 3, "b": 1, "c": 4, "d": 2}.items():
        (tmp_path / f"{name}-cache").write_bytes(bytes(10))
        os.utime(tmp_path / f"{name}-cache", (used, 0))
    compiled.tidy(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*-cache")) == ["a-cache", "c-cache"]


def test_the_file_recommends_how_to_sample_unless_options_say(run, model, tmp_path):
    greedy = run("--temp", 0, "-n", 12, "a")
    write_model(tmp_path / "model.gguf", model[0], model[1] | {"general.sampling.top_k": 1})
    assert run("--temp", 9, "-n", 12, "--mmap", "a") == greedy
    assert run("--temp", 9, "-n", 12, "--top-k", 0, "-s", 1, "a") != greedy


def test_the_files_repetition_penalty_is_applied(run, model, tmp_path):
    plain, penalized = (run(*GREEDY, "-n", 30, "--repeat-penalty", x, "a") for x in (1, 4))
    write_model(
        tmp_path / "model.gguf", model[0], model[1] | {"general.sampling.penalty_repeat": 4.0}
    )
    assert run(*GREEDY, "-n", 30, "a") == penalized != plain
    assert run(*GREEDY, "-n", 30, "--repeat-last-n", 0, "a") == plain


def test_a_stop_string_ends_the_text(run, tmp_path):
    chain = dict(zip(b"abcd", b"bcde", strict=True))
    write_chain(tmp_path / "model.gguf", None, chain)
    assert run("--temp", 0, "--stop", "xy", "--stop", "de", "a") == (0, "bc\n", "")


def test_a_draft_gives_the_same_text_and_its_acceptance_rate(run, model, tmp_path):
    status, out, err = run(*GREEDY, "-n", 9, "-md", tmp_path / "model.gguf", "a")
    assert (status, out) == run(*GREEDY, "-n", 9, "a")[:2]
    assert err == "jaxggml: accepted 6 of 6 guesses (100%)\n"


def test_a_chat_remembers_its_turns_and_outlives_a_bad_one(run, model, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"a\n\n{'x' * 200}\nb"))
    status, out, err = run(*GREEDY, "-n", 4, "-i", "-sys", "S")
    tokenizer, messages, expected = Tokenizer(model[1]), [{"role": "system", "content": "S"}], ""
    for line in "ab":
        messages.append({"role": "user", "content": line})
        expected += (text := reference_text(*model, tokenizer.encode_chat(messages), 4))
        messages.append({"role": "assistant", "content": text[:-1]})
    assert (status, out, err.count("\n")) == (0, expected, 1)
    assert "leaves no room" in err


def test_each_line_of_requests_gets_its_result_or_its_error(run, model, tmp_path):
    good = [
        {"id": "é", "prompt": "a\u2028b", "stop": None},
        {"messages": [{"role": "user", "content": "c"}], "max_tokens": 2.0, "logprobs": 1},
        {"prompt": [1, 2, 3]},
    ]
    bad = {
        "{": "not JSON",
        "[]": "must be a JSON object",
        '{"prompt": "a", "max_token": 1}': "'max_token' is none of",
        '{"prompt": "a", "top_p": 2}': "top_p must be from 0 to 1",
        '{"id": NaN, "prompt": "a"}': "not JSON compliant",
        '{"messages": "a"}': "messages must be a list",
        "{}": "either a prompt or messages",
    }
    lines = [*(json.dumps(line, ensure_ascii=False) for line in good), "", *bad]
    (tmp_path / "in.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    status, out, err = run(*GREEDY, "-n", 4, "--requests", tmp_path / "in.jsonl")
    first, second, third, *failed = map(json.loads, out.splitlines())
    assert (status, first["id"], len(second["logprobs"])) == (1, "é", 2)
    assert "7 of 10 requests failed; the first is on line 5" in err
    chat = Tokenizer(model[1]).encode_chat
    prompts = [chat([{"role": "user", "content": text}]) for text in ("a\u2028b", "c")]
    for own, prompt, count in zip(
        (first, second, third), [*prompts, [1, 2, 3]], (4, 2, 4), strict=True
    ):
        assert (own["tokens"], own["stop"]) == (reference_greedy(*model, prompt, count), "limit")
    for own, message in zip(failed, bad.values(), strict=True):
        assert message in own["error"]


def test_utf16_without_a_mark_is_named(run, model, tmp_path):
    (tmp_path / "prompt.txt").write_text("Why?", "utf-16-le")
    assert_fails(run("-f", tmp_path / "prompt.txt"), 2, "it has zero bytes, as UTF-16 does")


def test_the_users_own_compilation_cache_is_kept(run, model, tmp_path):
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    try:
        assert run("-n", "0", "a") == (0, "\n", "")
        assert jax.config.jax_compilation_cache_dir == str(tmp_path)
    finally:
        jax.config.update("jax_compilation_cache_dir", before)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGPIPE], ids=["ctrl-c", "closed-pipe"])
def test_endless_output_streams_and_ends_quietly(tmp_path, ending):
    path = tmp_path / "model.gguf"
    write_chain(path, byte_level_vocabulary(["h i"]), {ord("a"): ord("a")})
    command = [sys.executable, "-m", "jaxggml", "generate", "-m", path, "-c", "1000000", "a"]
    # This process may already hold most of a GPU's memory.
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(command, env=environment, stdout=PIPE, stderr=PIPE) as process:
        try:
            assert process.stdout.read(3) == b"aaa"
            if ending == signal.SIGINT:
                process.send_signal(ending)
            else:
                process.stdout.close()
            assert process.wait(timeout=30) == -ending
            (warning,) = process.stderr.read().splitlines()
            assert b"warning: the model was trained on a context of 128 tokens" in warning
        finally:
            process.kill()


def test_only_a_terminal_gets_progress_bars(run, model):
    options = ("-no-cnv", "-n", 2, *GREEDY, "a" * 40)
    status, out, err = run(*options, terminal=True)
    assert (status, out, "") == run(*options)
    assert re.search(rf"Loading: .* 0/{len(model[0])} .*Prompt: .* 0/40 .*\r +\r$", err)
