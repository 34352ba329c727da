"""A request in no dialect. Each dialect reads its body into one of these, and the queue runs it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ReplyStyle:
    """What a request asks of its reply's JSON. None of it changes what the model generates."""

    show_reasoning: bool
    stream_usage: bool = False  # whether OpenAI's stream ends with a chunk of token counts
    top_logprobs: int | None = None  # how many alternatives each token lists, or None for no log probabilities


@dataclass(frozen=True)
class Request:
    messages: list[dict[str, Any]]  # these three are the arguments of `Model.prepare`
    tools: list[Any] | None
    options: dict[str, Any]
    model: str | None  # the name is only echoed in the reply
    stream: bool
    style: ReplyStyle
    continues_assistant: bool = False  # whether it asks the model to go on with a message that it did not write
