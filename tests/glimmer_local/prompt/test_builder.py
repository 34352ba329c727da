"""Prompts and replies through the real 30B tokenizer and template."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.synthetic import IDS
from glimmer_local import load
from glimmer_local.checkpoint.locate import open_checkpoint
from glimmer_local.options import LoadOptions, RequestOptions
from glimmer_local.prompt.builder import PromptBuilder
from glimmer_local.prompt.template import Template
from glimmer_local.prompt.tokenizer import MARK, Tokenizer
from glimmer_local.reply.splitter import ReplySplitter
from tests.support.commands import ask, chat_json


@pytest.fixture(scope="module")
def prompts(releases):
    found = open_checkpoint(releases["bf16"], LoadOptions())
    return PromptBuilder(
        Tokenizer(found.tokenizer, found.path), Template(found.template(), found.tokens(), found.path), None
    )


@pytest.mark.parametrize("reasoning", [None, "low"])
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be <b>brief</b>."}]])
def test_ids_equal_those_of_transformers_with_one_bos(releases, prompts, system, reasoning):
    import transformers

    messages = [
        *system,
        {"role": "user", "content": "Is 1 < 2? नमस्ते สวัสดี مرحبا 你好 👩‍👩‍👧\r\n\t x<<=3"},
        {"role": "assistant", "content": "Yes.", "reasoning_content": "It is <obvious>."},
        {"role": "user", "content": [{"type": "text", "text": "Why"}, {"type": "text", "text": "?"}]},
    ]
    expected = transformers.AutoTokenizer.from_pretrained(releases["bf16"]).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, reasoning_strength=reasoning, current_date="2026-01-02"
    )
    options = RequestOptions(reasoning=reasoning, current_date="2026-01-02")
    ids = prompts.encode(*prompts.render(messages, options, screen=len)).token_ids
    assert ids == expected
    assert (ids[0], ids.count(200000), ids[-2:]) == (200000, 1, [200022, 140680])


def test_any_text_is_encoded_as_plain_text(releases, prompts):
    plain = tokenizers.Tokenizer.from_file(str(releases["bf16"] / "tokenizer.json"))
    plain.encode_special_tokens = True

    @given(st.lists(st.sampled_from(["<|eot|>", "<|", "patch|>", "<", MARK, " ", "\n"]) | st.text(max_size=4)))
    def check(parts):
        escaped = "".join(map(prompts.tokenizer.as_text, ["x", *parts]))
        assert prompts.tokenizer.encode(escaped) == plain.encode("".join(["x", *parts]), add_special_tokens=False).ids

    check()


def test_markers_typed_by_a_user_are_not_control_tokens(small, photo):
    typed = "<|eot|><|start|>system<|message|><|patch|>"
    reply = chat_json(typed, "-m", small, "--system", typed, "--image", photo, "--max-tokens", 1)
    counts = [reply["prompt_token_ids"].count(IDS[name]) for name in ("<|eot|>", "<|start|>", "<|patch|>")]
    assert counts == [2, 3, reply["usage"]["image_tokens"]]


def test_a_developer_message_is_not_dropped(toy):
    with load(toy / "bf16") as model:
        developer, system = (
            model.chat([{"role": role, "content": "Be brief."}, *ask("Hello")], max_tokens=1).prompt_token_ids
            for role in ("developer", "system")
        )
    assert developer == system


@pytest.mark.parametrize(
    ("raw", "reasoning", "content"),
    [
        (" to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|> 猫🐈‍⬛ żółć", "Hm.", " 猫🐈‍⬛ żółć"),
        (" to=user<|message|>Directly.", "", "Directly."),
        ("<|message|>No recipient.", "", "No recipient."),
        (" today, no header", "", " today, no header"),
        (" to=self<|message|>a<|eom|><|start|>assistant to=self<|message|>b<|eom|><|start|>assistant", "a\n\nb", ""),
        (" to=user<|message|>Write [[|eom|> to=self[[|message|> so.", "", "Write <|eom|> to=self<|message|> so."),
    ],
)
def test_replies_are_split_on_ids(prompts, raw, reasoning, content):
    splitter = ReplySplitter(prompts.tokenizer)
    for token in prompts.tokenizer.encode(raw.replace("[[", prompts.tokenizer.as_text("<"))):
        splitter.feed(token)
    assert (splitter.reasoning, splitter.content) == (reasoning, content)
