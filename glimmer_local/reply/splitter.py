"""Splits a reply into reasoning, answer and tool calls as its tokens arrive.

A Muse Glimmer turn is one or more messages, each `<|start|>assistant to=RECIPIENT<|message|>BODY`, closed by `<|eom|>`
or, last, by a stop token. The prompt ends inside the first header. Only token ids change the channel: the same
characters in a body are just text. A message to a tool is held until it ends, since only then is it known to be a call
and not text.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from glimmer_local.events import Content, Reasoning, ToolCall
from glimmer_local.prompt.control_tokens import END_OF_MESSAGE, MESSAGE, SELF, START, USER
from glimmer_local.prompt.tokenizer import Tokenizer
from glimmer_local.prompt.tools import Tool
from glimmer_local.reply.stops import StopStrings
from glimmer_local.reply.tool_calls import CALL_OPENING, parse_calls

# A recipient may be a little longer than a tool's name. The possessive `*+` keeps a run of spaces from backtracking.
PARTIAL_HEADER = re.compile(r"\s*+(assistant)?\s*+(t|to|to=[^\s<]{0,160})?\s*")
MAX_HEADER_CHARACTERS = 200
RECIPIENT_AT_END = re.compile(r"\bto=([^\s<]+)\s*\Z")
HEADER_BEFORE_CALL = re.compile(r"\s*(?:assistant)?\s*(?:to=[^\s<]*)?\s*")

Piece = Reasoning | Content | ToolCall
Channel = Literal["header", "reasoning", "content", "call"]


class ReplySplitter:
    def __init__(
        self, tokenizer: Tokenizer, tools: Mapping[str, Tool] = {}, stop: Sequence[str] = (), several_calls: bool = True
    ) -> None:
        self._tokenizer = tokenizer
        self._tools = tools
        self._several_calls = several_calls
        self._message_id = tokenizer.id_of(MESSAGE)  # None for a model that writes nothing but its answer
        self._boundary_ids = {tokenizer.id_of(END_OF_MESSAGE), tokenizer.id_of(START)}

        # The reply so far.
        self.content = ""
        self.reasoning = ""
        self.calls: list[ToolCall] = []
        self.stops = StopStrings(stop)
        self._ready: list[Piece] = []  # what the caller has not been given yet

        # The current message.
        self.channel: Channel = "content" if self._message_id is None else "header"
        self._decode = tokenizer.decoder()
        self._recipient = ""
        self._held = ""  # a header, a call, or the start of an answer that may yet turn out to be a call
        self._has_text = False  # whether any of its text has been let through
        self._skipped_header = False  # whether its text began before any `<|message|>`

    def feed(self, token: int) -> list[Piece]:
        """Takes any token but a stop token, and returns the pieces that it completes."""
        if token in self._boundary_ids:
            self._release_held(whole=True)
            self.channel = "header"
            self._decode = self._tokenizer.decoder()
        elif token == self._message_id:
            self._feed_message_token()
        elif token not in self._tokenizer.special_ids or self.channel == "call":
            self._feed_text(self._decode(token))
        return self._take_ready()

    def finish(self, whole: bool) -> list[Piece]:
        """Returns what was held back. `whole` is false if a limit ended the reply, and not the model."""
        self._release_held(whole)
        self._emit_content(self.stops.flush())
        return self._take_ready()

    def _take_ready(self) -> list[Piece]:
        ready = self._ready
        self._ready = []
        return ready

    def _feed_message_token(self) -> None:
        if self.channel == "header":
            self._begin_body(_find_recipient(self._held) or USER)
        elif self.channel == "call":
            self._held += MESSAGE
        elif self.channel == "reasoning":
            # The model may go on to its next header without closing its reasoning.
            recipient = _find_recipient(self.reasoning[-MAX_HEADER_CHARACTERS:])
            if recipient:
                self._begin_body(recipient)

    def _begin_body(self, recipient: str) -> None:
        self._recipient = recipient
        self._held = ""
        self._has_text = False
        self._skipped_header = False
        if recipient == SELF:
            self.channel = "reasoning"
        elif recipient != USER and self._tools:
            self.channel = "call"
        else:
            self.channel = "content"

    def _feed_text(self, text: str) -> None:
        if self.channel == "reasoning":
            self._add_reasoning(text)
            return
        if self._message_id is None and not self._has_text:
            text = text.removeprefix(" ")  # this space follows a prompt that ends in "Assistant:"
        self._held += text
        if self.channel == "header" and not _may_be_header(self._held):
            answer = self._held  # the model has skipped the header, so what it wrote is its answer
            self._begin_body(USER)
            self._held = answer
            self._skipped_header = True
        if self.channel == "content":
            self._route_answer()

    def _route_answer(self) -> None:
        """Lets held text through, unless it may open a call. Such a message is a call, whatever its header said."""
        if self._tools and not self._has_text:
            body = self._held.lstrip()
            if self._skipped_header:
                body = HEADER_BEFORE_CALL.sub("", body, count=1)
            if body.startswith(CALL_OPENING):
                self.channel = "call"
                self._held = body
                return
            if CALL_OPENING.startswith(body):  # it is too soon to tell
                return
        self._release_held(whole=True)

    def _release_held(self, whole: bool) -> None:
        """Held text becomes calls or a part of the answer. An unfinished header is dropped."""
        text = self._held
        self._held = ""
        if self.channel == "call":
            calls, text = parse_calls(text, self._recipient, self._tools, whole)
            self._add_calls(calls)
        if self.channel != "header":
            self._add_content(text)

    def _add_calls(self, calls: list[ToolCall]) -> None:
        for call in calls:
            if self.calls and not self._several_calls:
                return  # the model can ask again for the rest, once it has the first one's result
            self._emit_content(self.stops.flush())
            self.calls.append(call)
            self._ready.append(call)

    def _add_content(self, text: str) -> None:
        if text:
            text = self._separate(text, earlier=self.content)
            self._emit_content(self.stops.feed(text))

    def _add_reasoning(self, text: str) -> None:
        if text:
            text = self._separate(text, earlier=self.reasoning)
            self._emit_content(self.stops.flush())  # text that was held for a stop string keeps its place
            self.reasoning += text
            self._ready.append(Reasoning(text))

    def _separate(self, text: str, earlier: str) -> str:
        """Puts a blank line before a message's first text, if its channel has earlier text."""
        is_first = not self._has_text
        self._has_text = True
        return f"\n\n{text}" if is_first and earlier else text

    def _emit_content(self, text: str) -> None:
        if text:
            self.content += text
            self._ready.append(Content(text))


def _may_be_header(text: str) -> bool:
    return bool(PARTIAL_HEADER.fullmatch(text)) or "assistant".startswith(text.lstrip())


def _find_recipient(text: str) -> str | None:
    match = RECIPIENT_AT_END.search(text)
    return match[1] if match else None
