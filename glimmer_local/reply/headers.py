"""Reads a message's header, `assistant to=RECIPIENT`, where it belongs and where the model has misplaced it."""

import re
from collections.abc import Callable, Iterable

from glimmer_local.prompt.control_tokens import SELF, USER

ROLE = "assistant"
MAX_HEADER_CHARACTERS = 200


def _any_prefix_of(word: str) -> str:
    return "|".join(word[:length] for length in range(len(word), 0, -1))


# A recipient may be a little longer than a tool's name. Possessive repeats keep a run of spaces from backtracking.
_RECIPIENT = r"[^\s<]{0,160}+"
_HEADER = re.compile(rf"\s*+(?P<role>{ROLE})?\s*+(?:to=(?P<recipient>{_RECIPIENT})\s*+)?")
PARTIAL_HEADER = re.compile(rf"\s*+(?:{_any_prefix_of(ROLE)}|(?:{ROLE})?\s*+(?:t|to|to={_RECIPIENT})?\s*+)")
_OTHER_ROLE = re.compile(r"(?:user|system|tool)[\w .:/=-]*")  # after `<|start|>`, where only a header can follow

# The same inside a body, where little may be held back.
_STRAY_HEADER = re.compile(rf"(?:{ROLE})? ?to=(?P<recipient>{_RECIPIENT})\s{{0,4}}\Z")
_PARTIAL_STRAY_HEADER = re.compile(
    rf"(?:{_any_prefix_of(ROLE)}|(?:{ROLE})? ?(?:t|to|to={_RECIPIENT}\s{{0,4}})?)\Z",
)


def may_be_header(text: str, after_start: bool) -> bool:
    """Whether a message that opens with this text may still be in its header."""
    if len(text) > MAX_HEADER_CHARACTERS:
        return False
    if after_start and (_OTHER_ROLE.fullmatch(text) or any(role.startswith(text) for role in (USER, "system", "tool"))):
        return True
    return bool(PARTIAL_HEADER.fullmatch(text))


def find_recipient(header: str) -> str:
    """The recipient of a header that `<|message|>` has closed."""
    match = _STRAY_HEADER.search(header.rstrip())
    return (match and match["recipient"]) or USER


def split_unclosed(text: str, expects_role: bool, is_tool: Callable[[str], bool]) -> tuple[str, str]:
    """The recipient and the start of the body, in a message that has no `<|message|>` between them.

    The prompt has the first message's role, so there the word "assistant" by itself is a part of the answer.
    """
    header = _HEADER.match(text)
    assert header
    recipient = header["recipient"]
    if recipient is None:
        has_role = expects_role and header["role"]
        return USER, text[header.end() :] if has_role else text
    for name in (SELF, USER):
        if recipient.startswith(name) and recipient != name and not is_tool(recipient):  # as in `to=userHello`
            return name, text[header.start("recipient") + len(name) :]
    return recipient or USER, text[header.end() :]


class StrayHeaderFilter:
    """Holds back the end of a body's text while it could be a header, which only what follows it can tell."""

    def __init__(self) -> None:
        self._held = ""

    def feed(self, text: str) -> str:
        """The text that can be let through now."""
        text = self._held + text
        partial = _PARTIAL_STRAY_HEADER.search(text, max(len(text) - MAX_HEADER_CHARACTERS, 0))
        assert partial  # it matches the empty text at the end
        self._held = text[partial.start() :]
        return text[: partial.start()]

    def take_header(self) -> tuple[str, str | None]:
        """At `<|message|>` or a tag: the held text that is no header, and the recipient if a header names one."""
        text = self._take_held()
        header = _STRAY_HEADER.search(text)
        if not header:
            return text, None
        return text[: header.start()], header["recipient"] or USER

    def finish(self, whole: bool, recipients: Iterable[str]) -> str:
        """The held text, unless it is surely a header or is what a limit has left of one."""
        text = self._take_held()
        header = _STRAY_HEADER.search(text)
        if not header:
            return text
        is_cut = not whole and any(name.startswith(header["recipient"]) for name in (SELF, USER, *recipients))
        return text[: header.start()] if is_cut or header[0].startswith(ROLE) else text

    def _take_held(self) -> str:
        text = self._held
        self._held = ""
        return text
