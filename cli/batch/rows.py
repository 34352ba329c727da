"""One file's result, as it is written and as it is read back."""

import re
from dataclasses import dataclass
from typing import Any

# It starts with a letter, so that no spreadsheet takes it for a number.
PROMPT_ID = re.compile(r"p[0-9a-f]{12}")
MAX_LINE_CHARACTERS = 16 * 10**6  # far more than a reply, and it bounds what reading some other file can take


@dataclass(frozen=True)
class Row:
    file: str
    prompt_id: str
    content: str = ""
    data: Any = None  # the content as parsed, if there is a schema and it fits
    finish_reason: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class SavedRow:
    """A row of an earlier run. `record` is all of it, with whatever the user has added, in its format's own form."""

    file: str
    prompt_id: str | None  # None in a row that the user wrote, such as a total
    failed: bool
    record: Any


class UnreadableOutputError(ValueError):
    """The file is not as a batch wrote it. The message is the reason, as a clause."""


def encodable(text: str) -> str:
    """UTF-8 cannot hold a lone surrogate, which is half an emoji or a stray byte of a file's name."""
    return re.sub(r"[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)
