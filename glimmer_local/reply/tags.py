"""Divides a message's text into ATEM's tags and the text between them, as it arrives.

The result does not depend on how the text was divided into tokens.
"""

import re
from dataclasses import dataclass

TAG_STARTS = ("<atem:", "</atem:")
MAX_NAME_CHARACTERS = 256  # of a parameter. It also bounds how much is held back and read again.

# A sound parameter's name may hold angle brackets. Any other tag ends at `>`, or where that `>` was forgotten.
_PARAMETER_START = rf'<atem:parameter name="[^"\n]{{0,{MAX_NAME_CHARACTERS}}}'
_ANY_TAG = rf"</?atem:(?:(?:invoke|parameter)\s{{0,8}})?[^<>\n]{{0,{MAX_NAME_CHARACTERS}}}>?"
_TAG = re.compile(rf'{_PARAMETER_START}">|{_ANY_TAG}')
_UNFINISHED_PARAMETER = re.compile(rf'{_PARAMETER_START}"?\Z')
_KIND = re.compile(r"<(/?)atem:(\w*)")
_NAME = re.compile(r"""name\s*=\s*(?:"([^"]*)|'([^']*)|([^\s>]*))""")


@dataclass(frozen=True)
class Tag:
    text: str  # as it was written
    kind: str  # such as "invoke" or "/parameter"
    name: str  # its attribute, or "" if it has none


class TagScanner:
    def __init__(self) -> None:
        self.held = ""  # the end of the text, if it is or may become the start of a tag

    def feed(self, text: str) -> list[str | Tag]:
        text = self.held + text
        items: list[str | Tag] = []
        position = 0
        while position < len(text) and not _is_unfinished(text, position):
            if match := _TAG.match(text, position):
                items.append(_read_tag(match[0]))
                position = match.end()
                continue
            end = text.find("<", position + 1)
            if end < 0:
                end = len(text)
            items.append(text[position:end])
            position = end
        self.held = text[position:]
        return items

    def finish(self) -> list[str | Tag]:
        """What was held back, at the end of a message."""
        text = self.held
        self.held = ""
        if text.startswith(TAG_STARTS):
            return [_read_tag(text)]
        return [text] if text else []


def _is_unfinished(text: str, position: int) -> bool:
    """Whether what starts here could be a tag that more text would complete."""
    if _UNFINISHED_PARAMETER.match(text, position):
        return True
    if match := _TAG.match(text, position):
        return match.end() == len(text) and not text.endswith(">")
    return any(start.startswith(text[position : position + len(start)]) for start in TAG_STARTS)


def _read_tag(text: str) -> Tag:
    kind = _KIND.match(text)
    assert kind
    name = _NAME.search(text)
    return Tag(text, kind[1] + kind[2], "".join(name.groups("")) if name else "")
