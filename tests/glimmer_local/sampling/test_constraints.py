"""Constrained decoding through the Python API: schemas, forced calls, and a cap on reasoning."""

import json

import jsonschema
import pytest

from glimmer_local import load
from tests.support.serving import BOUNDED_SCHEMA, OPENAI_WEATHER, script, user

BOUNDED_FORMAT = {"type": "json_schema", "json_schema": {"schema": BOUNDED_SCHEMA}}
SET_TOOL = {"name": "set", "parameters": BOUNDED_SCHEMA}
CHOOSE_SET = {"type": "function", "function": {"name": "set"}}


@pytest.fixture(scope="module")
def model(toy):
    with load(toy / "nvfp4") as loaded:
        yield loaded


def constrained_replies(model):
    """Answers in JSON and forced calls. The first of each is greedy, and the rest are close to random."""
    hello = user("Hello")
    answers = [model.chat(hello, response_format=BOUNDED_FORMAT, temperature=0)]
    calls = [model.chat(hello, [SET_TOOL], tool_choice="required", temperature=0, parallel_tool_calls=False)]
    for seed in range(2):
        hot = dict(temperature=9, top_k=0, top_p=1, seed=seed, max_reasoning_tokens=3)
        answers.append(model.chat(hello, response_format=BOUNDED_FORMAT, **hot))
        calls.append(model.chat(hello, [OPENAI_WEATHER, SET_TOOL], tool_choice=CHOOSE_SET, **hot))
    return answers, calls


def test_a_schema_and_a_forced_call_hold_at_any_temperature_and_a_drafter_changes_no_token(toy):
    with load(toy / "bf16", context=1024) as model:
        answers, calls = constrained_replies(model)
    with load(toy / "bf16", context=1024, draft=toy / "assistant", draft_depth=7) as model:
        drafted_answers, drafted_calls = constrained_replies(model)

    assert answers[0].reasoning == "A greeting."
    for reply in answers + drafted_answers:
        jsonschema.validate(json.loads(reply.content), BOUNDED_SCHEMA)
    for reply in calls + drafted_calls:
        (call,) = reply.tool_calls
        assert call["name"] == "set"
        jsonschema.validate(call["arguments"], BOUNDED_SCHEMA)
        assert reply.content == ""
        assert reply.finish_reason == "tool_calls"

    assert drafted_answers[0].draft.accepted > 0
    for plain, drafted in zip(answers + calls, drafted_answers + drafted_calls, strict=True):
        assert drafted.token_ids == plain.token_ids


def test_a_required_call_comes_though_the_model_would_stop_after_reasoning(model, monkeypatch):
    script(monkeypatch, model, " to=self<|message|>Hm.<|eot|>")
    tools = [{"name": "now"}]
    reply = model.chat(user("Hello"), tools, tool_choice="required", max_reasoning_tokens=30, parallel_tool_calls=False)
    assert reply.tool_calls == [{"name": "now", "arguments": {}}]


def test_a_cap_on_reasoning_still_lets_the_model_call_a_tool(model):
    whole_thought = 5  # tokens
    question = user("What is the weather in Oslo?")
    reply = model.chat(question, [OPENAI_WEATHER], temperature=0, max_reasoning_tokens=whole_thought)
    assert reply.tool_calls == [{"name": "get_weather", "arguments": {"city": "Oslo"}}]


def test_a_tool_choice_of_none_bars_calls_and_leaves_the_prompt_as_it_is(model):
    question = user("What is the weather in Oslo?")
    free = model.chat(question, [OPENAI_WEATHER], max_tokens=1)
    barred = model.chat(question, [OPENAI_WEATHER], temperature=0, tool_choice="none", max_tokens=60)
    assert barred.tool_calls == []
    assert barred.prompt_token_ids == free.prompt_token_ids
