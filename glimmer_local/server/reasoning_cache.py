"""Remembers the reasoning behind recent tool calls, and puts it back into the requests that follow them.

Most clients do not send the reasoning back with a tool's result. The model would then lose its thread, and the prefix
cache would miss. A call's id does come back, so it carries the id of the reply that made the call.
"""

from typing import Any

# Both are more than a context can hold.
MAX_REPLIES = 1024
MAX_CHARACTERS = 1 << 20


def make_call_id(prefix: str, reply_id: str, index: int) -> str:
    return f"{prefix}_{reply_id}_{index}"


def _reply_id_of(call_id: str) -> str:
    _prefix, _, rest = call_id.partition("_")
    reply_id, _, _index = rest.rpartition("_")
    return reply_id


class ReasoningCache:
    def __init__(self) -> None:
        self._by_reply_id: dict[str, str] = {}  # oldest first

    def add(self, reply_id: str, reasoning: str) -> None:
        self._by_reply_id[reply_id] = reasoning
        while len(self._by_reply_id) > MAX_REPLIES or self._characters() > MAX_CHARACTERS:
            oldest = next(iter(self._by_reply_id))
            del self._by_reply_id[oldest]

    def restore(self, messages: list[dict[str, Any]], kept_turns: int | None) -> list[dict[str, Any]]:
        """The messages with their reasoning. If `kept_turns` is a number, only so many of the latest turns have any."""
        restored = []
        later_turns = 0  # A turn is all that the assistant writes between two messages of the user's.
        role_after = "user"
        for message in reversed(messages):
            role = message["role"]
            if role == "assistant":
                later_turns += role_after == "user"
                is_kept = kept_turns is None or later_turns <= kept_turns
                message = self._with_reasoning(message) if is_kept else message | {"reasoning_content": None}
            if role in ("assistant", "user"):
                role_after = role
            restored.append(message)
        return restored[::-1]

    def _with_reasoning(self, message: dict[str, Any]) -> dict[str, Any]:
        """The message with its reasoning, if it has tool calls and came without any."""
        if message.get("reasoning_content"):
            return message
        match message:
            case {"tool_calls": [{"id": str(call_id)}, *_]}:
                return message | {"reasoning_content": self._by_reply_id.get(_reply_id_of(call_id))}
        return message

    def _characters(self) -> int:
        return sum(map(len, self._by_reply_id.values()))
