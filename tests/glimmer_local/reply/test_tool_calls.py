"""Tool calls: how they are parsed from what a model writes, and how they reach a caller of the Python API."""

import json
from itertools import takewhile

import pytest

from glimmer_local import Content, Finished, GlimmerWarning, InputError, Reasoning, ToolCall, load
from glimmer_local.prompt.tools import read_tools
from glimmer_local.reply.splitter import ReplySplitter
from tests.support.serving import BOUNDED_SCHEMA, OPENAI_WEATHER, encode_reply, invoke, script, turn, user

PARAMETERS = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "count": {"type": "integer"},
        "deep": {"$ref": "#/$defs/flag"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "items": {"type": "array"},
        "anything": {},
        "size": {"type": ["string", "integer"]},
        "level": {"enum": ["1", 2]},
        "same": {"$ref": "#/properties/note/anyOf/0"},
    },
    "$defs": {"flag": {"type": "boolean"}},
}
NAMES = ["read", "fs.read", "a-b", "mcp__x__y", "get_time"]
TOOLS = [{"name": name, "parameters": PARAMETERS} for name in NAMES]
PATH = '<atem:parameter name="path">/a</atem:parameter>'


@pytest.fixture
def parse(tokenizer):
    """Feeds a whole reply to a splitter, with no model, and returns the splitter."""

    def parse(raw):
        splitter = ReplySplitter(tokenizer, read_tools(TOOLS))
        for token in encode_reply(tokenizer, raw.removesuffix("<|eot|>")):
            splitter.feed(token)
        splitter.finish(whole=True)
        return splitter

    return parse


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        *(("path", text, text) for text in ('{"a":1}', "007", "true", "  a\n", "", '"q"', "a</atem:parameter>b")),
        ("path", "a<|message|>b</atem:invoke>", "a<|message|>b</atem:invoke>"),
        ("count", " 7\n", 7),
        ("count", "seven", "seven"),
        ("count", "NaN", "NaN"),
        ("count", "[7]", "[7]"),
        ("count", "null", None),
        ("size", "1.10", "1.10"),
        ("size", "3", 3),
        ("level", "1", "1"),
        ("same", "12", "12"),
        ("count", "1e999", "1e999"),
        ("deep", "True", True),
        ("note", "null", None),
        ("note", "5", "5"),
        ("items", '["é", {"b": null}]', ["é", {"b": None}]),
        ("items", r'["\ud83d", "\ud83d\ude00"]', ["\ufffd", "😀"]),
        ("a<b>", "word", "word"),
        ("anything", "[1]", [1]),
        ("unlisted", "word", "word"),
    ],
)
def test_a_value_is_typed_by_its_schema(parse, key, written, value):
    (call,) = parse(turn(("read", invoke("read", **{key: written})))).calls
    assert call.name == "read"
    assert json.dumps(call.arguments) == json.dumps({key: value})  # in Python, True would equal 1


@pytest.mark.parametrize(
    "raw",
    [
        turn(("read", '<atem:invoke name="read.path">/a</atem:parameter>\n</atem:invoke>')),
        turn(("read.path", invoke("read.path", path="/a"))),
        turn(("read.read", invoke("read.read", path="/a"))),
        turn(("read", invoke("functions.read", path="/a"))),
        turn(("read", invoke("read<|message|>", path="/a"))),
        turn(("read", f'<atem:invoke name="read<|message|>{PATH}</atem:invoke>')),
        turn(("read", f'<atem:invoke name="read">{PATH}')),
        turn(("user", invoke("read", path="/a"))),
        f" to=read{invoke('read', path='/a')}<|eot|>",
        f" to=self<|message|>Hm. to=read<|message|>{invoke('read', path='/a')}<|eot|>",
    ],
)
def test_a_call_with_a_known_slip_is_repaired(parse, raw):
    parsed = parse(raw)
    assert parsed.calls == [ToolCall("read", {"path": "/a"})]
    assert parsed.content == ""


def test_a_message_to_a_tool_that_holds_no_call_comes_back_as_text(parse):
    parsed = parse(turn(("read", "Just words.")))
    assert parsed.calls == []
    assert parsed.content == "Just words."


def test_a_call_left_open_does_not_swallow_the_next(parse):
    parsed = parse(turn(("read", f'<atem:invoke name="read">{PATH}\n<atem:invoke name="a-b">{PATH}</atem:invoke>')))
    assert parsed.calls == [ToolCall("read", {"path": "/a"}), ToolCall("a-b", {"path": "/a"})]


@pytest.fixture(scope="module")
def model(toy):
    with load(toy / "nvfp4") as loaded:
        yield loaded


@pytest.fixture
def reply_with(model, monkeypatch):
    """The reply of a model that is scripted to write `raw`. The events of its stream must agree with it."""

    def reply_with(raw, max_tokens=900, **options):
        script(monkeypatch, model, raw)
        *events, last = model.stream(user("Go."), TOOLS, max_tokens=max_tokens, **options)
        assert isinstance(last, Finished)
        assert [vars(event) for event in events if isinstance(event, ToolCall)] == last.reply.tool_calls
        assert "".join(event.text for event in events if isinstance(event, Content)) == last.reply.content
        return last.reply

    return reply_with


@pytest.mark.parametrize("weights", ["bf16", "gguf/toy-Q4_K_M.gguf"])
def test_the_toy_calls_a_tool_and_reads_its_result_with_the_recorded_tokens(toy, weights):
    expected = json.loads((toy / "expected.json").read_text())

    def run_case(model, name):
        case = expected["cases"][name]
        reply = model.chat(case["messages"], case["tools"], temperature=0, current_date=expected["current_date"])
        assert reply.prompt_token_ids == case["prompt_token_ids"]
        assert reply.token_ids == case["token_ids"]
        return reply

    with load(toy / weights) as model:
        call = run_case(model, "tool_call")
        answer = run_case(model, "tool_result")
    assert call.content == ""
    assert call.tool_calls == [{"name": "get_weather", "arguments": {"city": "Paris"}}]
    assert call.finish_reason == "tool_calls"
    assert answer.content == "It is sunny."
    assert answer.tool_calls == []
    assert answer.finish_reason == "stop"


def test_a_tool_result_needs_no_call_id(model):
    question = user("What is the weather in Cairo?")
    first = model.chat(question, [OPENAI_WEATHER], temperature=0)
    history = [*question, first.as_message(), {"role": "tool", "content": "rainy"}]
    second = model.chat(history, [OPENAI_WEATHER], temperature=0)
    assert second.content == "It is rainy."
    assert second.usage.cached_tokens > first.usage.prompt_tokens


def test_several_calls_sent_back_as_history_give_the_tokens_that_were_generated(reply_with, model):
    messages = [(name, invoke(name, count=count, items="[1, 2]")) for count, name in enumerate(NAMES)]
    reply = reply_with(turn(*messages))
    assert [call["name"] for call in reply.tool_calls] == NAMES
    assert reply.content == ""
    assert reply.reasoning == ""
    again = model.chat([*user("Go."), reply.as_message()], TOOLS, max_tokens=1)
    assert again.prompt_token_ids[:-2] == reply.prompt_token_ids + reply.token_ids  # the last two open a new turn


@pytest.mark.parametrize(
    "raw",
    [
        turn(("read", invoke("read")), ("a-b", invoke("a-b"))),
        turn(("user", invoke("read")), ("a-b", invoke("a-b"))),
        turn(("read", invoke("read") + invoke("a-b"))),
    ],
)
def test_without_parallel_calls_only_the_first_call_is_made(reply_with, raw):
    reply = reply_with(raw, parallel_tool_calls=False)
    assert reply.tool_calls == [{"name": "read", "arguments": {}}]
    assert reply.content == ""


@pytest.mark.parametrize(("recipient", "before"), [("user", ""), ("read", ""), ("user", " to=set<|message|>")])
def test_a_strict_tool_is_not_called_from_a_message_that_was_not_held_to_its_schema(
    model, monkeypatch, recipient, before
):
    script(monkeypatch, model, turn((recipient, before + invoke("set", ok="maybe"))))
    tools = [{"name": "read"}, {"name": "set", "parameters": BOUNDED_SCHEMA, "strict": True}]
    with pytest.warns(GlimmerWarning, match="strict tool"):
        reply = model.chat(user("Go."), tools, max_tokens=200)
    assert reply.tool_calls == []
    assert reply.content == ""


@pytest.mark.parametrize("next_message", [("read", invoke("read")), ("self", "Hm.")])
def test_text_held_for_a_stop_string_comes_before_the_next_message(model, monkeypatch, next_message):
    script(monkeypatch, model, turn(("user", "Look:\n"), next_message))
    events = model.stream(user("Go."), TOOLS, stop="\nUser:", max_tokens=200)
    pieces = [event for event in events if isinstance(event, Content | Reasoning | ToolCall)]
    leading_content = takewhile(lambda piece: isinstance(piece, Content), pieces)
    assert "".join(piece.text for piece in leading_content) == "Look:\n"


def test_a_model_without_tools_refuses_a_request_that_has_some(small):
    with load(small) as model, pytest.raises(InputError, match="takes no tools"):
        model.chat(user("Hello"), [OPENAI_WEATHER])
