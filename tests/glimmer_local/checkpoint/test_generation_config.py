"""generation_config.json as converters and trainers leave it."""

import json

import pytest
import transformers

from benchmarks import synthetic
from glimmer_local import load
from tests.support.commands import ask, chat_json

PUBLISHERS = {"temperature": 1.0, "top_p": 0.95, "top_k": 64}
END_OF_TEXT = 753  # These are the toy's ids.
END_OF_MESSAGE = 754
END_OF_TURN = 755


def write_defaults(folder, defaults):
    path = folder / "generation_config.json"
    if defaults is None:
        path.unlink()
    else:
        path.write_text(json.dumps(defaults))
    return folder


def sampled(folder, *requests):
    with load(folder, dtype="float32", text_only=True) as model:
        return [model.chat(ask("Hi"), max_tokens=16, seed=3, **options).token_ids for options in requests]


@pytest.mark.parametrize(
    ("defaults", "meant"),
    [
        ({"do_sample": False}, PUBLISHERS),
        (None, PUBLISHERS),
        ({"temperature": 1.5, "top_k": None}, PUBLISHERS | {"temperature": 1.5}),
        ({"do_sample": False, "temperature": 1.0}, {"temperature": 0}),
    ],
    ids=["as the converter writes it", "no file", "one value", "greedy by choice"],
)
def test_missing_sampling_defaults_are_the_publishers(small, copy_of, defaults, meant):
    by_default, as_meant = sampled(write_defaults(copy_of(small), defaults), {}, meant)
    assert by_default == as_meant


def test_a_llama_with_no_sampling_defaults_stays_greedy(tmp_path):
    synthetic.write_small_files(tmp_path, synthetic.small_config())
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    by_default, greedy = sampled(write_defaults(tmp_path, {"do_sample": False}), {}, {"temperature": 0})
    assert by_default == greedy


@pytest.mark.parametrize("listed", [END_OF_TEXT, [], [END_OF_MESSAGE, END_OF_TURN]])
def test_a_turn_ends_where_muse_glimmer_ends_it(toy, copy_of, listed):
    folder = write_defaults(copy_of(toy / "bf16"), {"eos_token_id": listed})
    reply = chat_json("Hello", "-m", folder, "--dtype", "float32", "--context", 256, "--text-only")
    assert END_OF_MESSAGE in reply["token_ids"]
    assert reply["token_ids"][-1] == END_OF_TURN
    assert reply["content"] == "Hello! How can I help?"
