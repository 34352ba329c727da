"""The reasoning behind recent tool calls. Most clients do not send it back with the results, and the model would then
have lost its thread, and the cache its prefix. A call's id comes back, so that is where the key goes.
"""

from typing import Any

MAX_REPLIES, MAX_CHARACTERS = 1024, 1 << 20  # more than a context holds


def call_id(prefix: str, key: str, number: int) -> str:
    return f"{prefix}_{key}_{number}"


class Thoughts:
    def __init__(self) -> None:
        self._kept: dict[str, str] = {}

    def keep(self, key: str, reasoning: str) -> None:
        self._kept[key] = reasoning
        while len(self._kept) > MAX_REPLIES or sum(map(len, self._kept.values())) > MAX_CHARACTERS:
            del self._kept[next(iter(self._kept))]

    def restored(self, message: dict[str, Any]) -> dict[str, Any]:
        match message:
            case {"tool_calls": [{"id": str(first)}, *_]} if not (
                message.get("reasoning_content") or message.get("reasoning")
            ):
                return message | {"reasoning_content": self._kept.get(first.partition("_")[2].rpartition("_")[0])}
        return message
