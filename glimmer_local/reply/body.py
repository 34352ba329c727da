"""The body of one message, with the protocol taken out of it: what remains is prose and calls."""

from collections.abc import Iterable, Mapping

from glimmer_local.events import ToolCall
from glimmer_local.prompt.tools import Tool
from glimmer_local.reply.headers import StrayHeaderFilter
from glimmer_local.reply.tags import TAG_STARTS, Tag, TagScanner
from glimmer_local.reply.tool_calls import CallParser

Part = str | ToolCall


class Body:
    """Text passes through the tag scanner, the call parser and the filter of stray headers, in that order."""

    def __init__(self, tools: Mapping[str, Tool], recipient: str, is_constrained: bool) -> None:
        self._tools = tools
        self._tags = TagScanner()
        self._calls = CallParser(tools, recipient, is_constrained)
        self._headers = StrayHeaderFilter()
        self._last_character = ""  # of the prose so far
        self._after_tag = False  # whether a tag has come since that character
        self._space: list[str] = []  # white space at the start or after a tag, which is dropped if a tag follows

    @property
    def in_call(self) -> bool:
        return self._calls.in_call or self._in_tag

    @property
    def in_value(self) -> bool:
        return self._calls.in_value

    @property
    def _in_tag(self) -> bool:
        return self._tags.held.startswith(TAG_STARTS)

    def feed(self, text: str) -> list[Part]:
        return self._parse(self._tags.feed(text))

    def take_header(self) -> tuple[list[Part], str | None]:
        """Takes a `<|message|>` that is in no value. Gives the recipient, if a header came just before it."""
        if self._tags.held:
            return [], None
        text, recipient = self._headers.take_header()
        if recipient:
            self._space.clear()
        return self._prose(text), recipient

    def finish(self, whole: bool) -> list[Part]:
        """What was held back. `whole` is false if a limit ended the message, which may have cut a tag short."""
        held = self._tags.finish()
        may_be_text = self.in_value or not (self._after_tag or self.in_call)
        parts = self._parse(item for item in held if whole and (may_be_text or isinstance(item, Tag)))
        parts += self._calls.finish(whole)
        parts += self._prose(self._headers.finish(whole, self._tools))
        if self._space and not (self._after_tag or held or parts or self.in_call):
            parts.append("".join(self._space))  # the message is nothing but white space
        return parts

    def _parse(self, items: Iterable[str | Tag]) -> list[Part]:
        parts: list[Part] = []
        for item in items:
            if isinstance(item, Tag):
                text, _ = self._headers.take_header()
                parts += self._prose(text)
                self._space.clear()
                self._after_tag = True
            for part in self._calls.feed(item):
                parts += self._prose(self._headers.feed(part)) if isinstance(part, str) else [part]
        return parts

    def _prose(self, text: str) -> list[Part]:
        if not text:
            return []
        if self._after_tag or not self._last_character:
            self._space.append(text)
            if text.isspace():
                return []
            text = "".join(self._space)
            self._space.clear()
            # A space keeps the words on either side of the markup apart, and keeps them from joining into a tag.
            if self._last_character.strip() and not text[0].isspace():
                text = f" {text}"
        self._after_tag = False
        self._last_character = text[-1]
        return [text]
