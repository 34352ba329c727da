"""The log probabilities of an answer's tokens, which OpenAI's two APIs and Ollama's write alike."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from pydantic import Field

from glimmer_local.events import Token
from glimmer_local.server.dialects.protocol import Json, ReplyContext

MAX_TOP_LOGPROBS = 20
LOWEST_LOGPROB = -9999.0  # this stands for minus infinity, which JSON cannot hold

TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


def logprobs_option(top_logprobs: int | None) -> int | None:
    """The option `logprobs` for a `ReplyStyle.top_logprobs`. A token has its own only if it has an alternative's."""
    return None if top_logprobs is None else max(top_logprobs, 1)


class Logprobs:
    """A token's JSON takes many times the memory of its event, so each is built only as it is sent."""

    def __init__(self, context: ReplyContext) -> None:
        self._top_logprobs = context.style.top_logprobs
        self._token_bytes = context.model.token_bytes
        self._tokens: list[Token] = []  # that have not been taken

    def add(self, token: Token) -> None:
        if token.channel == "content" and token.logprob is not None:
            self._tokens.append(token)

    def take(self) -> list[Json]:
        """The entries of the tokens since the last call, for a stream."""
        return [entry() for entry in self.take_lazily()]

    def take_lazily(self) -> list[Callable[[], Json]]:
        """The same as functions, for `Writer.body`."""
        tokens = self._tokens
        self._tokens = []
        return [partial(self._entry_with_alternatives, token) for token in tokens]

    def _entry_with_alternatives(self, token: Token) -> Json:
        assert token.logprob is not None
        alternatives = [self._entry(*pair) for pair in token.likeliest[: self._top_logprobs]]
        return self._entry(token.id, token.logprob) | {"top_logprobs": alternatives}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(data)}
