"""From a reply's tokens to its reasoning, its answer and its calls, however the text is divided into tokens."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from glimmer_local import Content, Reasoning, ToolCall
from glimmer_local.prompt.tools import read_tools
from glimmer_local.reply.headers import PARTIAL_HEADER
from glimmer_local.reply.splitter import ReplySplitter
from tests.support.serving import encode_reply, invoke

TOY_VOCABULARY = 768
PARAMETERS = {"properties": {"path": {"type": "string"}, "count": {"type": "integer"}}}
TOOLS = read_tools([{"name": "read", "parameters": PARAMETERS}])

CONTROLS = ["<|message|>", "<|eom|>", "<|start|>"]
HEADERS = [f"<|eom|><|start|>assistant to={to}<|message|>" for to in ("self", "user", "read")]
WORDS = [" to=self", " to=user", " to=read", "assistant", " ", "\n", "to", "猫", "ST", "OP", "<", "<atem:", "é!"]
CALL_PIECES = [
    invoke("read", path="猫 STOP", count=1),
    '<atem:invoke name="read',
    '">',
    '<atem:parameter name="path">/a</atem:parameter>',
    "</atem:invoke>",
]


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
def test_only_control_tokens_change_a_replys_channel(tokenizer, raw, reasoning, content):
    splitter = ReplySplitter(tokenizer)
    for token in encode_reply(tokenizer, raw):
        splitter.feed(token)
    splitter.finish(whole=True)
    assert splitter.reasoning == reasoning
    assert splitter.content == content


def split(tokenizer, tokens):
    splitter = ReplySplitter(tokenizer, TOOLS, stop=["STOP", "TOPé"])
    events = []
    for token in tokens:
        events += splitter.feed(token)
        if splitter.stops.found:
            break
    events += splitter.finish(whole=True)
    assert "".join(event.text for event in events if isinstance(event, Reasoning)) == splitter.reasoning
    assert "".join(event.text for event in events if isinstance(event, Content)) == splitter.content
    calls = [event for event in events if isinstance(event, ToolCall)]
    return {"reasoning": splitter.reasoning, "content": splitter.content, "calls": calls, "stop": splitter.stops.found}


@pytest.mark.filterwarnings("ignore:The model wrote a call")
def test_the_splitter_gives_the_same_however_the_text_is_tokenized(tokenizer):
    """The same text as the tokenizer would divide it, as single bytes, and cut at each character."""
    token_of = {tokenizer.bytes_of(token): token for token in range(TOY_VOCABULARY)}

    def as_single_bytes(tokens):
        for token in tokens:
            if token in tokenizer.special_ids:
                yield token
            else:
                yield from (token_of[bytes([byte])] for byte in tokenizer.bytes_of(token))

    def count_controls(tokens):
        return sum(token in tokenizer.special_ids for token in tokens)

    @example([" to=user", "<|message|>", "assistant", invoke("read")])
    @example([" ", "assistant", " to=self", "<|message|>", "é!"])
    @given(st.lists(st.sampled_from(CONTROLS + WORDS + CALL_PIECES + 2 * HEADERS), max_size=9))
    def check(pieces):
        text = "".join(pieces)
        whole = tokenizer.encode(text)
        expected = split(tokenizer, whole)
        assert split(tokenizer, as_single_bytes(whole)) == expected
        for cut in range(len(text)):
            tokens = tokenizer.encode(text[:cut]) + tokenizer.encode(text[cut:])
            if count_controls(tokens) == count_controls(whole):  # a control token that is cut in two becomes text
                assert split(tokenizer, tokens) == expected

    check()


@pytest.mark.timeout(60)
def test_the_header_pattern_does_not_backtrack_over_a_run_of_spaces():
    """With backtracking, this would take days."""
    assert not PARTIAL_HEADER.fullmatch(" " * 1_000_000 + "x")
