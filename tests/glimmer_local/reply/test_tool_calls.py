"""Tool calls through the Python API: read from what the model writes, and enforced."""

import json
import time
from itertools import takewhile

import jsonschema
import llguidance
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from glimmer_local import Content, Finished, InputError, Reasoning, ToolCall, load
from glimmer_local.prompt.tools import read_tools
from glimmer_local.reply.grammars import call_grammar
from glimmer_local.reply.splitter import HEADER_SO_FAR, ReplySplitter
from glimmer_local.reply.stops import StopStrings
from glimmer_local.sampling.grammar_masks import checked_grammar
from tests.support.serving import WEATHER, invoke, script, turn, user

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


@pytest.fixture(scope="module")
def model(toy):
    with load(toy / "nvfp4") as loaded:
        yield loaded


@pytest.fixture
def reply_to(model, monkeypatch):
    def reply(raw, **options):
        script(monkeypatch, model, raw)
        *events, last = model.stream(user("Go."), TOOLS, **{"max_tokens": 900} | options)
        assert isinstance(last, Finished)
        assert [vars(event) for event in events if isinstance(event, ToolCall)] == last.reply.tool_calls
        assert "".join(event.text for event in events if isinstance(event, Content)) == last.reply.content
        return last.reply

    return reply


@pytest.mark.parametrize("name", ["tool_call", "tool_result"])
@pytest.mark.parametrize("weights", ["bf16", "gguf/toy-Q4_K_M.gguf"])
def test_the_toys_tool_cases(toy, weights, name):
    expected = json.loads((toy / "expected.json").read_text())
    case = expected["cases"][name]
    with load(toy / weights) as model:
        reply = model.chat(case["messages"], case["tools"], temperature=0, current_date=expected["current_date"])
    assert (reply.prompt_token_ids, reply.token_ids) == (case["prompt_token_ids"], case["token_ids"])
    call = {"name": "get_weather", "arguments": {"city": "Paris"}}
    wanted = ("", [call], "tool_calls") if name == "tool_call" else ("It is sunny.", [], "stop")
    assert (reply.content, reply.tool_calls, reply.finish_reason) == wanted


def test_a_loop_needs_no_ids(model):
    first = model.chat(question := user("What is the weather in Cairo?"), [WEATHER], temperature=0)
    second = model.chat([*question, first.as_message(), {"role": "tool", "content": "rainy"}], [WEATHER], temperature=0)
    assert (second.content, second.usage.cached_tokens > first.usage.prompt_tokens) == ("It is rainy.", True)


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
        ("anything", "[1]", [1]),
        ("unlisted", "word", "word"),
    ],
)
def test_a_value_is_typed_by_its_schema(reply_to, key, written, value):
    reply = reply_to(turn(("read", invoke("read", **{key: written}))))
    assert json.dumps(reply.tool_calls) == json.dumps([{"name": "read", "arguments": {key: value}}])


def test_several_calls_with_no_reasoning_first_round_trip(reply_to, model):
    reply = reply_to(turn(*((name, invoke(name, count=n, items="[1, 2]")) for n, name in enumerate(NAMES))))
    assert ([call["name"] for call in reply.tool_calls], reply.content, reply.reasoning) == (NAMES, "", "")
    again = model.chat([*user("Go."), reply.as_message()], TOOLS, max_tokens=1)
    assert again.prompt_token_ids[:-2] == reply.prompt_token_ids + reply.token_ids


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
def test_known_slips_are_repaired(reply_to, raw):
    reply = reply_to(raw)
    assert (reply.tool_calls, reply.content) == ([{"name": "read", "arguments": {"path": "/a"}}], "")


@pytest.mark.parametrize(
    "body",
    [
        "Just words.",
        invoke("write", path="/a"),
        invoke("other.read", path="/a"),
        invoke("read.path"),
        '<atem:invoke name="read">/a</atem:invoke>',
        '<atem:invoke name="read"><atem:parameter name="path">/a',
    ],
)
def test_what_is_no_call_comes_back_as_text(reply_to, body):
    reply = reply_to(turn(("read", body)))
    assert (reply.tool_calls, reply.content, reply.finish_reason) == ([], body, "stop")


def test_a_call_that_a_limit_cuts_short_is_never_made(reply_to, model):
    half = f' to=read<|message|><atem:invoke name="read">{PATH}'
    reply = reply_to(half, max_tokens=len(model._engine.prompts.tokenizer.encode(half)))
    assert (reply.tool_calls, reply.finish_reason, reply.content.endswith(PATH)) == ([], "length", True)


def test_the_parser_gives_the_same_at_every_split(model):
    """The same text as single bytes, as the tokenizer would divide it, and cut anywhere in between."""
    tokenizer, tools = model._engine.prompts.tokenizer, read_tools(TOOLS)
    of_byte = {data: n for n in range(768) if len(data := tokenizer.bytes_of(n)) == 1}
    controls = ["<|message|>", "<|eom|>", "<|start|>"]
    words = [" to=self", " to=user", " to=read", "assistant", " ", "\n", "to", "猫", "ST", "OP", "<", "<atem:", "é!"]
    words += [invoke("read", path="猫 STOP", count=1), '<atem:invoke name="read', '">', PATH, "</atem:invoke>"]
    headers = [f"<|eom|><|start|>assistant to={to}<|message|>" for to in ("self", "user", "read")]

    def parsed(tokens):
        splitter, events = ReplySplitter(tokenizer, tools, ["STOP", "TOPé"]), []
        for token in tokens:
            events += [] if splitter.stops.found else splitter.feed(token)
        events += splitter.finish(whole=True)
        texts = ["".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Content)]
        assert texts == [splitter.reasoning, splitter.content]
        return texts, [event for event in events if isinstance(event, ToolCall)], splitter.stops.found

    @example([" to=user", "<|message|>", "assistant", invoke("read")])
    @example([" ", "assistant", " to=self", "<|message|>", "é!"])
    @given(st.lists(st.sampled_from(controls + words + 2 * headers), max_size=9))
    def check(pieces):
        whole = tokenizer.encode(text := "".join(pieces))
        singly = [
            n
            for token in whole
            for n in (
                [token] if token in tokenizer.special_ids else [of_byte[bytes([b])] for b in tokenizer.bytes_of(token)]
            )
        ]
        expected = parsed(whole)
        assert parsed(singly) == expected
        for cut in range(len(text)):
            tokens = tokenizer.encode(text[:cut]) + tokenizer.encode(text[cut:])
            if sum(n in tokenizer.special_ids for n in tokens) == sum(n in tokenizer.special_ids for n in whole):
                assert parsed(tokens) == expected

    check()


BOUNDED = {
    "type": "object",
    "properties": {
        "ok": {"type": "boolean"},
        "unit": {"enum": ["°C", "°F"]},
        "code": {"type": "string", "pattern": "^[a-c]/[0-9]+$", "maxLength": 5},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
        "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
    },
    "required": ["ok", "code", "days"],
    "additionalProperties": False,
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
}


def test_a_schema_and_a_required_call_hold_at_any_temperature_with_a_drafter_or_none(toy):
    form = {"type": "json_schema", "json_schema": {"schema": BOUNDED}}
    tools, named = [WEATHER, {"name": "set", "parameters": BOUNDED}], {"type": "function", "function": {"name": "set"}}
    runs = []
    for drafting in ({}, {"draft": toy / "assistant", "draft_depth": 15}):
        with load(toy / "bf16", dtype="float32", context=1024, **drafting) as model:
            greedy = model.chat(user("Hello"), response_format=form, temperature=0)
            assert greedy.reasoning == "A greeting."
            replies = [
                greedy,
                model.chat(user("Hello"), tools[1:], tool_choice="required", temperature=0, parallel_tool_calls=False),
            ]
            for seed in range(3):
                hot = dict(temperature=9, top_k=0, top_p=1, seed=seed, max_reasoning_tokens=3)
                replies.append(model.chat(user("Hello"), response_format=form, **hot))
                replies.append(model.chat(user("Hello"), tools, tool_choice=named, **hot))
        for answer, called in zip(replies[::2], replies[1::2], strict=True):
            (call,) = called.tool_calls
            assert (call["name"], called.content, called.finish_reason) == ("set", "", "tool_calls")
            jsonschema.validate(call["arguments"], BOUNDED)
            jsonschema.validate(json.loads(answer.content), BOUNDED)
        runs.append([reply.token_ids for reply in replies])
    assert (runs[0] == runs[1], greedy.draft.accepted > 0) == (True, True)


def grammar_of(schema, **beside):
    parameters = {"properties": {"n": {"anyOf": [{"type": "integer"}]}, "a": schema}, "$defs": {"e <": {"enum": ["x"]}}}
    return checked_grammar(call_grammar(read_tools([{"name": "f", "parameters": parameters | beside}])["f"]), "It")


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"allOf": [{"$ref": "#/$defs/e%20%3C"}]}, "x", "y"),
        ({"$ref": "#/properties/n/anyOf/0"}, "1", "y"),
        ({"type": "array", "items": {"$ref": "#/properties/n"}}, "[1]", '["y"]'),
        ({"type": "array", "items": {"$ref": "#"}}, '[{"n": 1, "a": []}]', "[[], 1"),
        ({"type": "string", "pattern": r"^\d/\$"}, "1/$ each", "1/"),
        ({"type": ["string", "null"], "maxLength": 2}, "null", "abc"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}], "maxLength": 2}, "null", "abc"),
        ({"type": "integer", "enum": [1, 2], "minimum": 2}, "2", "1"),
    ],
)
def test_a_parameter_is_held_to_its_schema_however_that_is_written(model, schema, right, wrong):
    def fits(value):
        matcher = llguidance.LLMatcher(model._engine.grammar_masks._tokens, grammar_of(schema), log_level=0)
        tokens = model._engine.prompts.tokenizer.encode(invoke("f", a=value))
        return matcher.validate_tokens(tokens) == len(tokens)

    assert (fits(right), fits(wrong)) == (True, False)


@pytest.mark.parametrize(
    ("schema", "beside"),
    [
        ({"type": "string", "not": {"const": "x"}}, {}),
        ({"$ref": "#/$defs/missing"}, {}),
        ({"anyOf": [{"type": "string"}, {"$ref": "#/properties/a"}]}, {}),
        ({}, {"minProperties": 1}),
    ],
)
def test_a_parameter_that_cannot_be_held_is_refused(schema, beside):
    with pytest.raises(InputError, match="cannot be enforced"):
        grammar_of(schema, **beside)


def test_a_grammar_holds_only_the_definitions_that_it_uses():
    assert "unused" not in grammar_of({"type": "array"}, **{"$defs": {"d": {"const": "unused"}}})


def test_a_required_call_comes_though_the_model_would_stop_after_reasoning(model, monkeypatch):
    script(monkeypatch, model, " to=self<|message|>Hm.<|eot|>")
    tools = [{"name": "now"}]
    reply = model.chat(user("Hello"), tools, tool_choice="required", max_reasoning_tokens=30, parallel_tool_calls=False)
    assert reply.tool_calls == [{"name": "now", "arguments": {}}]


def test_a_cap_on_reasoning_still_lets_it_call_and_none_does_not(model):
    question = user("What is the weather in Oslo?")
    capped = model.chat(question, [WEATHER], temperature=0, max_reasoning_tokens=5)  # just its whole thought
    assert capped.tool_calls == [{"name": "get_weather", "arguments": {"city": "Oslo"}}]
    barred = model.chat(question, [WEATHER], temperature=0, tool_choice="none", max_tokens=60)
    assert (barred.tool_calls, barred.prompt_token_ids) == ([], capped.prompt_token_ids)


@pytest.mark.parametrize(
    "raw",
    [
        turn(("read", invoke("read")), ("a-b", invoke("a-b"))),
        turn(("user", invoke("read")), ("a-b", invoke("a-b"))),
        turn(("read", invoke("read") + invoke("a-b"))),
    ],
)
def test_without_parallel_calls_there_is_only_the_first(reply_to, raw):
    reply = reply_to(raw, parallel_tool_calls=False)
    assert (reply.tool_calls, reply.content) == ([{"name": "read", "arguments": {}}], "")


def test_a_call_left_open_does_not_swallow_the_next(reply_to):
    reply = reply_to(turn(("read", f'<atem:invoke name="read">{PATH}\n<atem:invoke name="a-b">{PATH}</atem:invoke>')))
    assert reply.tool_calls == [{"name": name, "arguments": {"path": "/a"}} for name in ("read", "a-b")]


@pytest.mark.parametrize("recipient", ["user", "read"])
def test_a_strict_tool_is_not_called_from_a_message_that_was_not_held_to_it(model, monkeypatch, recipient):
    script(monkeypatch, model, turn((recipient, body := invoke("set", ok="maybe"))))
    tools = [{"name": "read"}, {"name": "set", "parameters": BOUNDED, "strict": True}]
    reply = model.chat(user("Go."), tools, max_tokens=200)
    assert (reply.tool_calls, reply.content.endswith(body.partition("\n")[2])) == ([], True)


@pytest.mark.parametrize("after", [("read", invoke("read")), ("self", "Hm.")])
def test_text_held_for_a_stop_string_keeps_its_place(model, monkeypatch, after):
    script(monkeypatch, model, turn(("user", "Look:\n"), after))
    events = model.stream(user("Go."), TOOLS, stop="\nUser:", max_tokens=200)
    pieces = [event for event in events if isinstance(event, Content | Reasoning | ToolCall)]
    assert "".join(piece.text for piece in takewhile(lambda piece: isinstance(piece, Content), pieces)) == "Look:\n"


def test_long_texts_take_no_more_than_linear_time():
    started = time.process_time()
    assert len(StopStrings(["STOP"] * 4).feed("x" * 500_000 + "ST")) == 500_000
    assert not HEADER_SO_FAR.fullmatch(" " * 3000 + "x")
    assert time.process_time() - started < 1


def test_a_model_without_tools_says_so(small):
    with load(small) as model, pytest.raises(InputError, match="takes no tools"):
        model.chat(user("Hello"), [WEATHER])
