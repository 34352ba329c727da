"""Finds the paths of images and videos in a line, as terminals quote a dropped file and as people type one."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from urllib.parse import urlsplit
from urllib.request import url2pathname

from glimmer_local import InputError
from glimmer_local.media.attachments import Kind

IMAGES = "png|jpe?g|jfif|webp|avif|hei[cf]|gif|bmp|tiff?|ico|ppm|jp2"
VIDEOS = "mp4|m4v|mov|mkv|webm|avi|mpe?g|flv|ogv|wmv|3gp"
# A quote opens only at the start of a word, since prose has apostrophes. PowerShell puts "& " before a quoted path.
WORD = re.compile(r"""(?:& (?='))?(?:'[^'\n]*'(?:\\?'[^'\n]*'|\\')*|"[^"\n]*")(?=[\s.,;:?!]|$)|(?:\\.|\S)+""")
ABSOLUTE = re.compile(r"[/~]|[A-Za-z]:[\\/]|\\\\")
BACKSLASH_ESCAPES = os.name != "nt"  # on Windows it separates folders
MAX_WORDS = 8  # of a name with spaces and no quotes
MAX_CHARACTERS = 20_000


def dragged(line: str) -> tuple[list[tuple[Kind, str]], str]:
    """The files, and the text that is left. In a paste of several lines, only paths at the very start are taken."""
    words, found, text, taken = list(WORD.finditer(line[:MAX_CHARACTERS])), [], "", 0
    for last, word in enumerate(words):
        end = word.start() + len(word[0].rstrip(".,;:?!"))
        if not (suffix := re.search(rf"\.(?:({IMAGES})|{VIDEOS})['\"]?$", line[word.start() : end], re.IGNORECASE)):
            continue
        starts = [one.start() for one in words[max(0, last + 1 - MAX_WORDS) : last + 1] if one.start() >= taken]
        if "\n" in line:
            starts = [start for start in starts if not (text + line[taken:start]).strip()]
        readings = [(start, path) for start in starts for path in _readings(line[start:end])]
        if match := next(((start, path) for start, path in readings if os.path.isfile(os.path.expanduser(path))), None):  # noqa: PTH111, PTH113
            start, path = match
            kind: Kind = "image" if suffix[1] else "video"
            found.append((kind, path))
            before = text + line[taken:start]
            inside = before.strip() and line[end:].strip()  # a sentence keeps the name
            text, taken = before + (PurePath(path).name if inside else ""), end
        elif missing := [path for start, path in readings if start == word.start() and ABSOLUTE.match(path)]:
            raise InputError(f"There is no file {missing[-1]}. To send a path as text, put it in `backticks`.")
    return found, (text + line[taken:]).strip() if found else line


def _readings(written: str) -> Iterator[str]:
    """The path that it may stand for, most literal first."""
    written = written.removeprefix("& ")
    quoted = len(written) > 2 and written[0] == written[-1] and written[0] in "'\""
    yield (bare := written[1:-1] if quoted else written)
    with suppress(ValueError):
        if bare.startswith("file://"):
            yield url2pathname(urlsplit(bare).path)
        elif BACKSLASH_ESCAPES and not re.match(r"[A-Za-z]:\\", bare) and len(unescaped := shlex.split(written)) == 1:
            yield unescaped[0]
    if quoted and "''" in bare:
        yield bare.replace("''", "'")


def typed_path(argument: str) -> str:
    """A command's argument, in any of the same quotings."""
    readings = list(_readings(argument))
    return next((path for path in readings if os.path.exists(os.path.expanduser(path))), readings[-1])  # noqa: PTH110, PTH111
