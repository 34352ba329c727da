"""Fuzzes the splitter and the call parser, with replies in the toy's tokens.

Besides raising nothing, a reply must show no tag, have calls that can be sent as JSON, and not depend on its tokens.
"""

import json
import re
import warnings

from fuzz import harness
from glimmer_local.errors import GlimmerWarning
from glimmer_local.events import ToolCall
from glimmer_local.prompt.tokenizer import Tokenizer
from glimmer_local.prompt.tools import read_tools
from glimmer_local.reply.splitter import ReplySplitter

TOKENIZER_PATH = harness.TOY / "common" / "tokenizer.json"
TOKENIZER = Tokenizer(TOKENIZER_PATH.read_text, TOKENIZER_PATH)
TOY_VOCABULARY = 768
TOKEN_OF_BYTES = {TOKENIZER.bytes_of(token): token for token in range(TOY_VOCABULARY)}
PROPERTIES = {
    "path": {"type": "string"},
    "count": {"type": "integer"},
    "items": {"$ref": "#/$defs/list"},
    "mode": {"anyOf": [{"enum": ["1", 2]}, {"type": "null"}]},
}
PARAMETERS = {"properties": PROPERTIES, "required": ["path"], "$defs": {"list": {"type": "array"}}}
TOOLS = read_tools([{"name": "read", "parameters": PARAMETERS}, {"name": "user_info", "strict": True}])

# In an input, each of these bytes stands for a special token, so that one mutation adds or removes it.
SPECIAL_TOKENS = {1: "<|start|>", 2: "<|message|>", 3: "<|eom|>", 4: "<|patch|>"}
TAG = re.compile(r"</?atem:")

CALL = (
    b'<atem:function_calls>\n<atem:invoke name="read">\n<atem:parameter name="path">/a</atem:parameter>\n'
    b'<atem:parameter name="items">[1.5, {"a": "\\u00e9"}]</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
)
SEEDS = [
    b"1 to=self\2Hm.\3\1assistant to=read\2" + CALL,
    b"0 to=user\2Look." + CALL,
    b'1 to=read\2<atem:invoke name="read.count">7</atem:parameter>',
    b'1 to=read\2{"path": "/a"}',
    b"3 to=userHello STOP",
]
WORDS = [*re.findall(rb"<[^>]*>", CALL), b" to=self", b" to=user", b" to=read", b"assistant", b"\\ud83d", b"1e999"]


def parse(data: bytes) -> None:
    """The first byte holds the request's settings, and the rest is the reply."""
    if not data:
        return
    text = TOKENIZER.as_text(data[1:].decode(errors="replace").replace("\ufdd0", "")).translate(SPECIAL_TOKENS)
    tokens = TOKENIZER.encode(text)
    reasoning, content, calls = _split(tokens, settings=data[0])
    assert not TAG.search(f"{reasoning} {content}")
    json.dumps([call.arguments for call in calls], ensure_ascii=False, allow_nan=False).encode()

    single_bytes = [single for token in tokens for single in _as_single_bytes(token)]
    assert _split(single_bytes, settings=data[0]) == (reasoning, content, calls)


def _as_single_bytes(token: int) -> list[int]:
    if token in TOKENIZER.special_ids:
        return [token]
    return [TOKEN_OF_BYTES[bytes([byte])] for byte in TOKENIZER.bytes_of(token)]


def _split(tokens: list[int], settings: int) -> tuple[str, str, list[ToolCall]]:
    tools = {} if settings & 4 else TOOLS
    stop = ["STOP"] if settings & 2 else []
    splitter = ReplySplitter(TOKENIZER, tools, stop, several_calls=not settings & 8)
    for token in tokens:
        splitter.feed(token)
    splitter.finish(whole=bool(settings & 1))
    return splitter.reasoning, splitter.content, splitter.calls


if __name__ == "__main__":
    warnings.simplefilter("ignore", GlimmerWarning)
    harness.run(parse, SEEDS, ["glimmer_local.reply", "glimmer_local.prompt.schemas"], WORDS)
