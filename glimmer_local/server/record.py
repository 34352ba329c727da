"""What became of one request. This module is light, since `glimmer_local.server` exports its class."""

from dataclasses import dataclass

from glimmer_local.events import Reply


@dataclass
class RequestRecord:
    method: str
    path: str
    status: int = 500
    seconds: float = 0
    reason: str = ""  # why it was refused, or failed
    reply: Reply | None = None
    prompt_tokens: int = 0  # if it was accepted
    left_out: int = 0  # how many parts of its history could not be read
