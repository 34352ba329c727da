"""Splits a reply into reasoning, answer and tool calls as its tokens arrive.

A Muse Glimmer turn is one or more messages, each `<|start|>assistant to=RECIPIENT<|message|>BODY`, closed by `<|eom|>`
or, last, by a stop token. The prompt ends inside the first header. Only ids route: the same characters in a body are
just text. A tool's message is held until it ends, since only then is it known to be a call and not text.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from glimmer_local.events import Content, Reasoning, ToolCall
from glimmer_local.prompt.tokenizer import Tokenizer
from glimmer_local.prompt.tools import Tool
from glimmer_local.reply.stops import StopStrings
from glimmer_local.reply.tool_calls import BODY, OPENING, read_calls

HEADER_SO_FAR = re.compile(r"\s*+(assistant)?\s*+(t|to|to=[^\s<]{0,160})?\s*")
RECIPIENT = re.compile(r"\bto=([^\s<]+)\s*\Z")
HEADER_BEFORE_CALL = re.compile(r"\s*(?:assistant)?\s*(?:to=[^\s<]*)?\s*")
Piece = Reasoning | Content | ToolCall
Channel = Literal["header", "reasoning", "content", "call"]


class ReplySplitter:
    def __init__(
        self, tokenizer: Tokenizer, tools: Mapping[str, Tool] = {}, stop: Sequence[str] = (), several_calls: bool = True
    ) -> None:
        self._several_calls = several_calls
        self._tokenizer, self._tools, self.stops = tokenizer, tools, StopStrings(stop)
        self._body_id = tokenizer.id_of(BODY)
        self._header_ids = {tokenizer.id_of("<|eom|>"), tokenizer.id_of("<|start|>")}
        self._decode = tokenizer.decoder()
        self.channel: Channel = "content" if self._body_id is None else "header"
        self._held = ""  # a header, a call, or the start of an answer that may yet turn out to be a call
        self._recipient, self._began = "", False  # of the message, and whether any of its text has been let through
        self._headless = False  # its text began inside its header
        self._texts = {Content: "", Reasoning: ""}
        self._ready: list[Piece] = []
        self.calls: list[ToolCall] = []

    @property
    def content(self) -> str:
        return self._texts[Content]

    @property
    def reasoning(self) -> str:
        return self._texts[Reasoning]

    def feed(self, token: int) -> list[Piece]:
        if token in self._header_ids:
            self._close(whole=True)
            self.channel, self._decode = "header", self._tokenizer.decoder()
        elif token == self._body_id:
            self._body_token()
        elif token not in self._tokenizer.special_ids or self.channel == "call":
            self._add(self._decode(token))
        return self._taken()

    def finish(self, whole: bool) -> list[Piece]:
        """What was held back. `whole` is false if a limit ended the reply, and not the model."""
        self._close(whole)
        self._emit(Content, self.stops.flush())
        return self._taken()

    def _taken(self) -> list[Piece]:
        ready, self._ready = self._ready, []
        return ready

    def _body_token(self) -> None:
        if self.channel == "header":
            self._open(found[1] if (found := RECIPIENT.search(self._held)) else "user")
        elif self.channel == "call":
            self._held += BODY
        elif self.channel == "reasoning" and (found := RECIPIENT.search(self.reasoning[-200:])):
            self._open(found[1])  # the model went on to its next message without closing this one

    def _open(self, recipient: str) -> None:
        self._recipient, self._held, self._began, self._headless = recipient, "", False, False
        self.channel = (
            "reasoning" if recipient == "self" else "call" if self._tools and recipient != "user" else "content"
        )

    def _close(self, whole: bool) -> None:
        held, self._held = self._held, ""
        if self.channel == "call":
            calls, held = read_calls(held, self._recipient, self._tools, whole)
            if not self._several_calls:  # the model can ask again for the rest, once it has this one's result
                calls = calls[: 1 - len(self.calls)]
            if calls:
                self._emit(Content, self.stops.flush())
            self.calls += calls
            self._ready += calls
        if self.channel != "header":
            self._say(Content, held)

    def _add(self, text: str) -> None:
        if self.channel == "reasoning":
            return self._say(Reasoning, text)
        if self._body_id is None and not self._began:
            text = text.removeprefix(" ")  # after a prompt that ends in "Assistant:"
        self._held += text
        if self.channel == "header":
            if HEADER_SO_FAR.fullmatch(text := self._held) or "assistant".startswith(text.lstrip()):
                return None
            self._open("user")  # the model skipped the header: what it wrote is its answer
            self._held, self._headless = text, True
        if self.channel == "content" and not self._may_be_a_call():
            self._close(whole=True)
        return None

    def _may_be_a_call(self) -> bool:
        """A message that opens with a call is one, whatever its header said."""
        if self._began or not self._tools:
            return False
        rest = HEADER_BEFORE_CALL.sub("", self._held, count=1) if self._headless else self._held.lstrip()
        if rest.startswith(OPENING):
            self.channel, self._held = "call", rest
        return OPENING.startswith(rest[: len(OPENING)])

    def _say(self, kind: type[Content | Reasoning], text: str) -> None:
        if text:
            text, self._began = "\n\n" * (not self._began and bool(self._texts[kind])) + text, True
            self._emit(Content, self.stops.feed(text) if kind is Content else self.stops.flush())
            self._emit(Reasoning, text * (kind is Reasoning))

    def _emit(self, kind: type[Content | Reasoning], text: str) -> None:
        if text:
            self._texts[kind] += text
            self._ready.append(kind(text))
