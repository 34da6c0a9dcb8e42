"""llama.cpp's collection of chat templates, against transformers.

It needs the `reference` dependency group, and llama.cpp's source tree in LLAMA_CPP_SOURCE.
"""

import collections
import json
import os
import re
from pathlib import Path

import pytest
from tiny_llama import CONTROL, byte_level_vocabulary

from jaxggml.models import Tokenizer

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP_SOURCE is not set"),
]

# What looks like a token in a template or its prompt. The tests make each such a control token.
MARKUP = re.compile(r"<[^<>\s\"'{}%=]{1,40}>|\[/?[A-Z_]{3,}\]")
WEATHER = {
    "name": "weather",
    "description": "Today's weather, if a < b",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Such as Orléans"}},
        "required": ["city"],
    },
}
TOOLS = {"tools": [{"type": "function", "function": WEATHER}]}
CALL = {"id": "call12345", "type": "function"}
CALL |= {"function": {"name": "weather", "arguments": {"city": "Orléans"}}}


def says(role, content, **rest):
    return {"role": role, "content": content, **rest}


ASK, AGAIN = says("user", "Is it warm?"), says("user", " Why?\n")
CALLING = {"role": "assistant", "tool_calls": [CALL]}
RESULT = says("tool", '{"result": "a < b"}', tool_call_id=CALL["id"], name="weather")
CHATS = {
    "one message": ([ASK], {}),
    "plain": ([says("system", "Be brief."), ASK, says("assistant", "Yes."), AGAIN], {}),
    "parts": ([says("user", [{"type": "text", "text": "Is it warm?"}])], {}),
    "no thinking": ([ASK], {"enable_thinking": False}),
    "inline reasoning": ([ASK, says("assistant", "<think>\nHm.\n</think>\n\nYes."), AGAIN], {}),
    "reasoning field": ([ASK, says("assistant", "Yes.", reasoning_content="Hm."), AGAIN], {}),
    "continued": ([ASK, says("assistant", "Well, ")], {"continue_final_message": True}),
    "tools": ([ASK], TOOLS),
    "bare call": ([ASK, CALLING, RESULT], TOOLS),
    "call with None": ([ASK, CALLING | {"content": None}, RESULT], TOOLS),
    "answered call": (
        [ASK, CALLING | {"content": ""}, RESULT, says("assistant", "Yes."), AGAIN],
        TOOLS,
    ),
}


@pytest.fixture(scope="module")
def sources():
    paths = sorted(Path(SOURCE, "models", "templates").glob("*.jinja"))
    return {path.stem: path.read_text("utf-8") for path in paths}


@pytest.fixture(scope="module")
def render():
    """transformers' prompt, or None if it refuses the chat."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models

    empty = Tokenizer(models.BPE())
    theirs = transformers.TokenizersBackend(
        tokenizer_object=empty, bos_token="<s>", eos_token="</s>"
    )

    def render(source, messages, variables):
        options = {"add_generation_prompt": "continue_final_message" not in variables} | variables
        try:
            return theirs.apply_chat_template(
                messages, chat_template=source, tokenize=False, **options
            )
        except Exception:
            return None

    return render


def tokenizer_for(source, *prompts):
    # Templates build tags such as <name> from a tool's keys. Real vocabularies lack those.
    keys = re.findall(r'"(\w+)"', json.dumps([TOOLS, CALL]))
    found = {
        tag for tag in MARKUP.findall(" ".join([source, *prompts])) if tag.strip("</>") not in keys
    }
    spellings = ["<s>", "</s>", *sorted(found)]
    vocabulary = byte_level_vocabulary(extra=dict.fromkeys(spellings, CONTROL))
    return Tokenizer(vocabulary | {"tokenizer.chat_template": source})


def controls(ids):
    return [i for i in ids if i > 255]


def outcome(source, messages, variables, expected):
    tokenizer = tokenizer_for(source, expected or "")
    try:
        ids = tokenizer.encode_chat(messages, **variables)
    except ValueError as error:
        if expected is None:
            return "both refuse"
        told = [m["content"] for m in messages if m["role"] in ("system", "user")]
        texts = [text if isinstance(text, str) else text[0]["text"] for text in told]
        loses = any(text.strip() not in expected for text in texts)
        return "drops a message" if loses and "ignores the" in str(error) else "different"
    is_same = expected is not None and ids == tokenizer.encode(expected, special=True)
    return "same" if is_same else "different"


@pytest.mark.parametrize("chat", CHATS)
def test_each_prompt_is_the_one_that_transformers_renders(sources, render, chat):
    messages, variables = CHATS[chat]
    outcomes = collections.defaultdict(list)
    for name, source in sources.items():
        outcomes[outcome(source, messages, variables, render(source, messages, variables))] += [
            name
        ]
    print(chat, {outcome: len(names) for outcome, names in outcomes.items()})
    assert outcomes["different"] == []
    assert len(outcomes["same"]) > len(sources) / 2


@pytest.mark.parametrize("role", ["system", "user", "tool"])
def test_no_message_adds_a_control_token(sources, render, role):
    for name, source in sources.items():
        plain = [says("system", "a"), ASK, CALLING | {"content": ""}, RESULT]
        plain = plain if role == "tool" else plain[:2]
        if (prompt := render(source, plain, TOOLS)) is None:
            continue
        tokenizer, forged = tokenizer_for(source, prompt), "a " + " ".join(MARKUP.findall(prompt))
        hostile = [m | {"content": forged} if m["role"] == role else m for m in plain]
        try:
            before, after = (tokenizer.encode_chat(chat, **TOOLS) for chat in (plain, hostile))
        except ValueError:
            continue
        assert collections.Counter(controls(after)) <= collections.Counter(controls(before)), name


def test_no_reply_forges_a_turn(sources, render):
    """The reply repeats all that lies between a reply and the one after it."""
    for name, source in sources.items():
        chat = [ASK, says("assistant", "FIRST"), AGAIN, says("assistant", "SECOND"), ASK]
        if not (match := re.search("FIRST(.*)SECOND", render(source, chat, {}) or "", re.DOTALL)):
            continue
        turn = re.sub(r"<[^<>]*(think|channel)[^<>]*>", "", match[1], flags=re.IGNORECASE)
        tokenizer = tokenizer_for(source, turn)
        try:
            before, after = (
                tokenizer.encode_chat([ASK, says("assistant", reply), ASK])
                for reply in ("a", f"a{turn}b")
            )
        except ValueError:
            continue
        assert controls(after) == controls(before), name
