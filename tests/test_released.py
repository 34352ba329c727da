"""What users of the first release may rely on.

The files in `data/released` were written by that release, and are never rewritten. New flags, keys and names may be
added to the product, but none of those in `surface.json` may go.
"""

import json
from pathlib import Path

import pytest

import glimmer_local
from glimmer_local import Conversation, Token, load, plan
from tests.support.commands import ask, chat_json, command_json, glimmer

RELEASED = Path(__file__).parent / "data" / "released"
SURFACE = json.loads((RELEASED / "surface.json").read_text())

# A value for each keyword of `load`, but for `mmproj`, which only a GGUF model takes.
LOAD_KEYWORDS = dict(
    vram_budget="90%",
    host_budget="1GB",
    context=256,
    kv_cache="exact",
    quantize="none",
    head="int8",
    draft="ngram",
    draft_depth=3,
    prefill_chunk=32,
    image_max_tokens=16,
    text_only=True,
    device="cpu",
    dtype="auto",
)
REQUEST_KEYWORDS = dict(
    max_tokens=3,
    temperature=0.7,
    top_p=0.9,
    top_k=20,
    min_p=0.01,
    seed=1,
    logprobs=2,
    reasoning="low",
    max_reasoning_tokens=100,
    current_date="2026-01-01",
    stop=["never said"],
    tool_choice="none",
    parallel_tool_calls=False,
    response_format={"type": "text"},
    each_token=True,
)


@pytest.fixture(scope="module")
def model(small):
    with load(small, **LOAD_KEYWORDS) as loaded:
        yield loaded


def dotted_keys(document):
    """Each key of a JSON object, and of the objects inside it, as in "usage.prompt_tokens"."""
    keys = set(document)
    for key, value in document.items():
        if isinstance(value, dict):
            keys |= {f"{key}.{inner}" for inner in dotted_keys(value)}
    return keys


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_each_released_flag_is_accepted(command):
    """An unknown flag is refused before --help is seen, while values and stray arguments are checked after it."""
    flags = [word for flag in SURFACE["flags"][command] for word in (flag, "1")]
    result = glimmer(command, "--help", *flags)
    assert result.exit_code == 0, result.stderr
    assert glimmer(command, "--help", *flags, "--no-such-flag", "1").exit_code == 2


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("chat", ["Hi", "--max-tokens", 2]),
        ("plan", []),
        ("bench", ["--prompt-tokens", 8, "--new-tokens", 2, "--rounds", 1, "--context", 32, "--text-only"]),
    ],
)
def test_each_released_json_key_is_printed(small, command, arguments):
    printed = command_json(command, "-m", small, *arguments)
    assert set(SURFACE["json"][command]) <= dotted_keys(printed)


@pytest.mark.parametrize("name", SURFACE["names"])
def test_each_released_name_is_exported(name):
    assert name in glimmer_local.__all__
    assert hasattr(glimmer_local, name)


@pytest.mark.parametrize("name", SURFACE["model"])
def test_each_released_attribute_is_on_a_loaded_model(model, name):
    assert hasattr(model, name)


def test_each_released_load_keyword_is_taken(model, toy):
    assert set(SURFACE["load"]) == {*LOAD_KEYWORDS, "mmproj"}
    assert model.context == 256
    assert not model.abilities["image"]
    for name in ("kv_cache", "quantize", "head", "draft", "prefill_chunk", "device"):
        assert model.plan.settings[name] == LOAD_KEYWORDS[name]
    with_tower = plan(toy / "gguf" / "toy-Q4_K_M.gguf", mmproj=toy / "gguf" / "mmproj-toy-F16.gguf")
    assert with_tower.transient_bytes["vision"] > 0


def test_each_released_request_keyword_is_taken(model):
    assert set(SURFACE["request"]) == set(REQUEST_KEYWORDS)
    events = list(model.stream(ask("Hi"), **REQUEST_KEYWORDS))
    reply = events[-1].reply
    assert [event.id for event in events if isinstance(event, Token)] == reply.token_ids
    assert [len(step) for step in reply.logprobs] == [2, 2, 2]
    assert model.chat(ask("Hi"), **REQUEST_KEYWORDS).token_ids == reply.token_ids


def test_a_released_conversation_is_read_whole():
    conversation = Conversation.open(RELEASED / "conversation-v1.json")
    assert conversation.system == "Be brief. 猫"
    assert conversation.reasoning == "low"
    (turn,) = conversation.turns
    image = turn.question[0]["image"]
    assert image.name == "halves.png"
    assert image.width == 112
    assert turn.reasoning == "Two halves."
    assert turn.content == "Left is green and right is yellow."


def test_a_released_conversation_resumes_with_its_image(toy):
    reply = chat_json("Hello", "-m", toy / "bf16", "--resume", RELEASED / "conversation-v1.json", "--max-tokens", 1)
    assert reply["usage"]["image_tokens"] == 8


def test_a_released_profile_is_shown_in_the_terminal_and_as_a_page(tmp_path):
    result = glimmer("profile", RELEASED / "profile-v1.json", "--html", tmp_path / "page.html")
    assert result.exit_code == 0, result.stderr
    assert "within the budget" in result.stdout
    assert "<polyline" in (tmp_path / "page.html").read_text("utf-8")
