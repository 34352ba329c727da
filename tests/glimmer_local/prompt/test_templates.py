"""Chat templates as converters, fine-tuning and other releases leave them."""

import json

import pytest
import transformers

from benchmarks import synthetic
from glimmer_local import load
from tests.glimmer_local.prompt.test_builder import HISTORY, SYSTEM, build_ids, read_builder
from tests.support.commands import chat_json
from tests.support.serving import user

# Each uses something that transformers offers and plain Jinja does not.
TEMPLATES = {
    "generation": (
        "{% set seen = 0 %}{% for m in messages %}\n  {% generation %}\n{% set seen = 1 %}{{ m.content }}"
        "{%- endgeneration %}\n{{ seen }}{% endfor %}"
    ),
    "tools and documents": "{{ tools is none }} {{ documents is none }} {{ tools is defined }}",
    "tojson": "{{ messages[0] | tojson(true, 2) }}{{ messages[1] | tojson(separators=(',', ':'), sort_keys=true) }}",
    "named tokens": "{{ bos_token }}{{ sep_token }}{{ image_token }}{{ boi_token }}{{ add_bos_token is defined }}",
    "thinking": "{% for m in messages %}{{ m.thinking }}{% if loop.index == 3 %}{% break %}{% endif %}{% endfor %}",
    "functions": "{{ dict.fromkeys('ab') | list }}{{ strftime_now(format='%%') }}{{ namespace(a=1).a }}",
}
NAMED_TOKENS = {
    "sep_token": "<|eom|>",
    "image_token": "<|patch|>",
    "extra_special_tokens": {"boi_token": "<|image_start|>"},
    "add_bos_token": True,
}


def always_directing(argument):
    """A template that, like the first release's, follows any system prompt with a directive of its own."""
    return (
        "{# It takes <atem:function_calls>. #}{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}"
        "{% if m.role == 'system' %}{{ '\\n\\n' }}Reasoning strength: {{ " + argument + " or 'high' }}.{% endif %}"
        "<|eot|>{% endfor %}<|start|>assistant"
    )


@pytest.fixture
def folder(small, copy_of):
    return copy_of(small)


def prompt_text(folder, system, reasoning=None):
    messages = [{"role": "system", "content": system}, *user("Hi")]
    with load(folder, dtype="float32", text_only=True) as model:
        reply = model.chat(messages, reasoning=reasoning, max_tokens=1)
        return b"".join(map(model.token_bytes, reply.prompt_token_ids)).decode()


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_renders_as_in_transformers(folder, name):
    (folder / "chat_template.jinja").write_text(TEMPLATES[name])
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | NAMED_TOKENS))
    messages = [SYSTEM, *HISTORY]
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, tokenize=False)
    assert read_builder(folder).template.render(messages) == expected


def test_a_fine_tunes_default_template_is_found_among_named_ones(small, folder):
    tagged = synthetic.TEMPLATE.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")
    named = [{"name": "rag", "template": "other"}, {"name": "default", "template": tagged}]
    (folder / "chat_template.jinja").unlink()
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": named}))
    reply = chat_json("Hi", "-m", folder, "--max-tokens", 1, "--dtype", "float32")
    assert reply["prompt_token_ids"] == build_ids(read_builder(small), user("Hi"))


@pytest.mark.parametrize(
    ("system", "reasoning", "expected"),
    [
        ("Reasoning strength: low", None, "Reasoning strength: low"),
        ("Reasoning effort: low. Be brief.", None, "Reasoning strength: low. Be brief."),
        ("Reasoning strength: low.", "xhigh", "Reasoning strength: xhigh."),
        ("Be brief.", None, "Be brief.\n\nReasoning strength: high."),
    ],
)
def test_a_template_that_always_adds_a_strength_gives_one_line(folder, system, reasoning, expected):
    (folder / "chat_template.jinja").write_text(always_directing("reasoning_strength"))
    assert prompt_text(folder, system, reasoning).startswith(f"<|start|>system<|message|>{expected}<|eot|>")


def test_the_strength_reaches_a_template_that_calls_it_effort(folder):
    (folder / "chat_template.jinja").write_text(always_directing("reasoning_effort"))
    assert "Reasoning strength: medium." in prompt_text(folder, "Be brief.", "medium")
