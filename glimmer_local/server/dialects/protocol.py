"""What a dialect must supply. A dialect is a module that reads one API's requests and writes its replies."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from glimmer_local.events import Event
from glimmer_local.server.errors import ApiError
from glimmer_local.server.request import ReplyStyle, Request

Json = dict[str, Any]


@dataclass(frozen=True)
class ServedModel:
    """What a dialect may know of the model."""

    name: str
    context: int
    token_bytes: Callable[[int], bytes]


@dataclass(frozen=True)
class ReplyContext:
    """What a writer must know of a reply besides its events."""

    reply_id: str
    style: ReplyStyle
    prompt_tokens: int
    model: ServedModel

    @property
    def model_name(self) -> str:
        """A reply echoes whatever name its request used."""
        return self.style.model or self.model.name


class Writer(Protocol):
    """Turns one reply's events into server-sent events, and builds the same reply as a single body."""

    def start(self) -> str:
        """The text that opens the stream."""

    def write(self, event: Event) -> str:
        """The text that an event adds to the stream. It may be empty, but never for `Finished`."""

    def body(self) -> Json:
        """The whole reply, once `Finished` has been written. A function in it is called for its value as it is sent."""


class Dialect(Protocol):
    KEEP_ALIVE: str  # what a silent stream sends, and its clients ignore

    def read_request(self, body: object) -> Request:
        """Raises `InputError` for anything in the body that cannot be honoured."""

    def make_writer(self, context: ReplyContext) -> Writer: ...

    def error_body(self, error: ApiError) -> Json: ...

    def error_event(self, error: ApiError) -> str:
        """The error as the end of a stream that has already begun."""


def server_sent_event(data: Json, name: str = "") -> str:
    """It is ASCII, so that no client can take a character such as U+2028 for the end of a line."""
    text = f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
    return f"event: {name}\n{text}" if name else text
