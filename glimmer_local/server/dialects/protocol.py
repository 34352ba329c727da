"""What a dialect supplies, and the failures that it must put in its own words."""

import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from glimmer_local.errors import ContextError, DoesNotFitError, GlimmerError, InputError
from glimmer_local.events import Event
from glimmer_local.server.request import Request

Json = dict[str, Any]


class Refusal(GlimmerError):
    def __init__(self, status: int, message: str, overflow: ContextError | None = None) -> None:
        super().__init__(message)
        self.status, self.overflow = status, overflow

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ContextError):
            return cls(400, str(error), error.with_traceback(None))  # whose frames hold the whole body
        if isinstance(error, InputError | DoesNotFitError):
            return cls(400, str(error))
        logging.getLogger("glimmer").error("A request failed.", exc_info=error)
        return cls(500, str(error) if isinstance(error, GlimmerError) else "The server failed. Its log has the cause.")


@dataclass(frozen=True)
class ReplyContext:
    """What a reply must know besides its events."""

    key: str  # random, for its ids
    model: str
    style: Json
    prompt_tokens: int
    context: int
    token_bytes: Callable[[int], bytes]


class Writer(Protocol):
    """Turns one reply's events into a stream, and keeps the same as a whole body."""

    def opening(self) -> str: ...
    def write(self, event: Event) -> Iterator[str]: ...
    def whole(self) -> Json: ...


class Dialect(Protocol):
    KEEP_ALIVE: str

    def read(self, body: object) -> Request: ...
    def writer(self, reply_context: ReplyContext) -> Writer: ...
    def error(self, refusal: Refusal) -> Json: ...
    def failure(self, refusal: Refusal) -> str:
        """The error as the end of a stream."""


def sent(data: Json, event: str = "") -> str:
    """One server-sent event. It is ASCII, so no client can take a character in it for the end of a line."""
    return f"event: {event}\n" * bool(event) + f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
