"""Arranges messages so that Muse Glimmer's template drops, repeats and rewrites none of them.

Three tags of our own pass through the template, and are taken out of its output. Escaped text has a mark after every
`<`, so a user's text can never hold them.
"""

import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

from glimmer_local.options import Strength
from glimmer_local.prompt.control_tokens import MESSAGE, START
from glimmer_local.prompt.messages import Message

SEPARATE_SYSTEM = "separate system"  # the role of a system message that never takes the default one's place
LATE_SYSTEM = "<|late system|>"  # opens a system message that is shown to the template as a user's
SHIELD = "<|shield|>"  # breaks up a phrase that the template must not recognize
DIRECTED = "<|directed|>"  # closes a system message that has a directive of its own
# The template takes any mention of "reasoning strength" or "reasoning effort" in a system message for a directive.
# It then rewrites the words, and drops the strength that the request asked for.
DIRECTIVE = r"\breasoning (?:strength|effort): *(?P<strength>low|medium|x?high)\b"
MENTION = re.compile(f"{DIRECTIVE}|reasoning(?= strength| effort)", re.IGNORECASE)
# The template of the first release adds its own directive even after such a message. Later ones do not.
SECOND_DIRECTIVE = re.compile(rf"{re.escape(DIRECTED)}(\s*{DIRECTIVE}\.?)?", re.IGNORECASE)

Part = dict[str, Any]


def render(messages: list[Message], strength: Strength | None, template: Callable[[list[Message]], str]) -> str:
    text = template(list(_arrange(messages, strength)))
    text = text.replace(f"{START}user{MESSAGE}{LATE_SYSTEM}", f"{START}system{MESSAGE}")
    return SECOND_DIRECTIVE.sub("", text).replace(SHIELD, "")


def directed_strength(messages: list[Message]) -> str | None:
    """The strength that the last directive in the leading system messages names, if they have one."""
    strength = None
    for part in _merge(_leading_system(messages)):
        for directive in re.finditer(DIRECTIVE, part.get("text", ""), re.IGNORECASE):
            strength = directive["strength"].lower()
    return strength


def _leading_system(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] == "system", messages))


def _arrange(messages: list[Message], strength: Strength | None) -> Iterator[Message]:
    """The template writes the tools after each system message, so it is shown only one.

    The leading system messages are merged. A later one passes as a user's, which keeps it in its place, so that each
    prompt of a conversation is still a prefix of the next.
    """
    leading = _leading_system(messages)
    if leading:
        parts = [_shield_mentions(part, strength) for part in _merge(leading)]
        if directed_strength(leading):
            parts += _as_parts(DIRECTED)
        yield {"role": "system", "content": _as_text_if_plain(parts)}
    for message in messages[len(leading) :]:
        if message["role"] in ("system", SEPARATE_SYSTEM):
            yield {"role": "user", "content": _as_text_if_plain(_as_parts(LATE_SYSTEM) + _as_parts(message["content"]))}
        elif message.get("tool_calls") and message["content"]:
            # The template writes a message's text or its calls, but never both.
            yield {key: value for key, value in message.items() if key != "tool_calls"} | {"end_turn": False}
            yield {"role": "assistant", "tool_calls": message["tool_calls"]}
        else:
            yield message


def _merge(messages: list[Message]) -> list[Part]:
    """The parts of all the messages, with a blank line between one message and the next."""
    parts: list[Part] = []
    for index, message in enumerate(messages):
        if index > 0:
            parts += _as_parts("\n\n")
        parts += _as_parts(message["content"])
    return parts


def _as_parts(content: str | list[Part]) -> list[Part]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_text_if_plain(parts: list[Part]) -> str | list[Part]:
    """A fine-tune's template may take only a string where the publisher's takes parts too."""
    if all("text" in part for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def _shield_mentions(part: Part, strength: Strength | None) -> Part:
    """Hides a mere mention from the template. A real directive stays, with the request's strength if it names one."""

    def rewrite(mention: re.Match[str]) -> str:
        if mention["strength"]:
            return f"Reasoning strength: {strength or mention['strength']}"
        return mention[0] + SHIELD

    if "text" not in part:
        return part
    return part | {"text": MENTION.sub(rewrite, part["text"])}
