"""Escaped text is encoded exactly as if the tokenizer had no special tokens."""

import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from glimmer_local.prompt.tokenizer import MARK
from tests.support.serving import read_tokenizer

LOOK_ALIKES = ["<|eot|>", "<|", "patch|>", "<", MARK, " ", "\n"]


def assert_any_text_stays_plain(folder):
    tokenizer = read_tokenizer(folder)
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.encode_special_tokens = True

    @given(st.lists(st.sampled_from(LOOK_ALIKES) | st.text(max_size=4)))
    def check(texts):
        texts = ["x", *texts]
        escaped = "".join(tokenizer.as_text(text) for text in texts)
        assert tokenizer.encode(escaped) == reference.encode("".join(texts), add_special_tokens=False).ids

    check()


def test_the_toys_tokenizer_finds_no_special_token_in_escaped_text(toy):
    assert_any_text_stays_plain(toy / "bf16")


def test_the_releases_tokenizer_finds_no_special_token_in_escaped_text(releases):
    assert_any_text_stays_plain(releases["bf16"])
