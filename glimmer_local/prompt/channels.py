"""Splits a reply into reasoning and answer as its tokens arrive.

A Muse Glimmer turn is one or more messages, each `<|start|>assistant to=RECIPIENT<|message|>BODY`, closed by `<|eom|>`
or, last, by a stop token. The prompt ends inside the first header. Only ids route: the same characters in a body are
just text.
"""

import re

from glimmer_local.events import Content, Reasoning
from glimmer_local.prompt.tokenizer import Tokenizer

HEADER_SO_FAR = re.compile(r"\s*(assistant)?\s*(t|to|to=\S{0,128})?\s*")


class ReplySplitter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._body_id = tokenizer.id_of("<|message|>")
        self._header_ids = {tokenizer.id_of("<|eom|>"), tokenizer.id_of("<|start|>")}
        self._decode = tokenizer.decoder()
        self._header: str | None = None if self._body_id is None else ""  # None inside a body
        self._channel: type[Content | Reasoning] = Content
        self._separator, self._reasoning_tokens = "", 0
        self._pieces: dict[type[Content | Reasoning], list[str]] = {Content: [], Reasoning: []}

    @property
    def content(self) -> str:
        return "".join(self._pieces[Content])

    @property
    def reasoning(self) -> str:
        return "".join(self._pieces[Reasoning])

    def to_the_answer(self, most_reasoning_tokens: int) -> list[int]:
        """The tokens that must come next if the reasoning has had its share, or else none."""
        if self._body_id is None or self._reasoning_tokens < most_reasoning_tokens:
            return []
        if self._header is None and self._channel is Reasoning:
            return self._tokenizer.encode("<|eom|><|start|>assistant to=user<|message|>")
        untouched = self._header == "" and not any(self._pieces.values())
        return self._tokenizer.encode(" to=user<|message|>") if untouched else []

    def feed(self, token: int) -> Content | Reasoning | None:
        if token in self._header_ids:
            self._header, self._decode = "", self._tokenizer.decoder()
        elif token == self._body_id and self._header is not None:
            self._open(Reasoning if self._header.split()[-1:] == ["to=self"] else Content)
        elif token not in self._tokenizer.special_ids:
            self._reasoning_tokens += self._header is None and self._channel is Reasoning
            return self._add(self._decode(token))
        return None

    def _open(self, channel: type[Content | Reasoning]) -> None:
        self._header, self._channel = None, channel
        self._separator = "\n\n" if self._pieces[channel] else ""

    def _add(self, text: str) -> Content | Reasoning | None:
        if self._header is not None:
            self._header = text = self._header + text
            if HEADER_SO_FAR.fullmatch(text) or "assistant".startswith(text):
                return None
            self._open(Content)  # the model skipped the header: what it wrote is its answer
        elif self._body_id is None and not self._pieces[Content]:
            text = text.removeprefix(" ")  # after a prompt that ends in "Assistant:"
        if not text:
            return None
        text, self._separator = self._separator + text, ""
        self._pieces[self._channel].append(text)
        return self._channel(text)
