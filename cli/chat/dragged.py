"""Finds the paths of files in a line, as terminals quote a dropped file and as people type one."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import cast
from urllib.parse import urlsplit
from urllib.request import url2pathname

from glimmer_local import AttachmentKind, InputError

IMAGE_SUFFIXES = "png|jpe?g|jfif|webp|avif|hei[cf]|gif|bmp|tiff?|ico|ppm|jp2"
VIDEO_SUFFIXES = "mp4|m4v|mov|mkv|webm|avi|mpe?g|flv|ogv|wmv|3gp"
# Each group is named for the kind of attachment.
MEDIA_SUFFIX = re.compile(
    rf"\.(?:(?P<image>{IMAGE_SUFFIXES})|(?P<video>{VIDEO_SUFFIXES})|(?P<file>pdf))['\"]?$", re.IGNORECASE
)
PUNCTUATION = ".,;:?!"
# A quote opens only at the start of a word, since prose has apostrophes.
WORD = re.compile(
    r"""
    (?:&[ ](?='))?                          # PowerShell puts "& " before a quoted path.
    (?: '[^'\n]*' (?:\\?'[^'\n]*'|\\')*     # In single quotes, an apostrophe is written '\'' or ''.
      | "[^"\n]*"
    ) (?=[\s.,;:?!]|$)
    | (?:\\.|\S)+                           # Without quotes, a backslash escapes a space.
    """,
    re.VERBOSE,
)
ABSOLUTE_PATH = re.compile(r"[/~]|[A-Za-z]:[\\/]|\\\\")
# How a dropped path starts, or a typed one that names its folder.
EXPLICIT_PATH = re.compile(r"""(?:& )?['"]?(?:/|(?:~|\.\.?|[A-Za-z]:)[\\/]|\\\\|file://)""")
PAGES_OPTION = re.compile(r"(?P<path>.*\S) +--pages[ =](?P<pages>.*)")
WINDOWS_DRIVE = re.compile(r"[A-Za-z]:\\")
BACKSLASH_ESCAPES = os.name != "nt"  # On Windows a backslash separates folders.
MAX_PATH_WORDS = 8  # in a path that has spaces and no quotes
MAX_SEARCHED_CHARACTERS = 20_000


def extract_files(line: str) -> tuple[list[tuple[AttachmentKind, str]], str]:
    """Returns the files that the line names, and the text that is left.

    An image, a video or a PDF may go by its bare name. Any other file needs its folder, as a dropped one has, since
    a question about code is full of names. In a paste of several lines, only paths at the very start are taken.
    """
    words = list(WORD.finditer(line[:MAX_SEARCHED_CHARACTERS]))
    files: list[tuple[AttachmentKind, str]] = []
    text = ""  # what is kept of line[:consumed]
    consumed = 0
    is_paste = "\n" in line
    for index, word in enumerate(words):
        last_word = word[0].rstrip(PUNCTUATION)
        suffix = MEDIA_SUFFIX.search(last_word)

        # A path may end here. If it has spaces, it began at one of the words before. The longest is tried first.
        end = word.start() + len(last_word)
        first_index = max(0, index + 1 - MAX_PATH_WORDS)
        starts = [first.start() for first in words[first_index : index + 1] if first.start() >= consumed]
        if not suffix:
            starts = [start for start in starts if EXPLICIT_PATH.match(line, start)]
        if is_paste:
            starts = [start for start in starts if not (text + line[consumed:start]).strip()]
        match = _find_file(line, starts, end)
        if match is None:
            if suffix and word.start() in starts:
                _refuse_missing_file(last_word)
            continue

        start, path = match
        kind = cast(AttachmentKind, suffix.lastgroup) if suffix else "file"
        files.append((kind, path))
        text += line[consumed:start]
        if text.strip() and line[end:].strip():  # In the middle of a sentence, the file's name stays.
            text += PurePath(path).name
        consumed = end
    if not files:
        return [], line
    return files, (text + line[consumed:]).strip()


def split_pages(argument: str) -> tuple[str, str | None]:
    """The path in a command's argument, and the pages that a `--pages` after it chooses."""
    match = PAGES_OPTION.fullmatch(argument)
    return (match["path"], match["pages"]) if match else (argument, None)


def unquote_path(argument: str) -> str:
    """The path in a command's argument, which may be quoted in any of the same ways. The file need not exist."""
    candidates = list(candidate_paths(argument))
    for path in candidates:
        if os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111 (pathlib raises on text that is no path)
            return path
    return candidates[-1]


def _find_file(line: str, starts: list[int], end: int) -> tuple[int, str] | None:
    """The first of the starts from which the line names a file up to `end`, and that file's path."""
    for start in starts:
        for path in candidate_paths(line[start:end]):
            if os.path.isfile(os.path.expanduser(path)):  # noqa: PTH111, PTH113 (as above)
                return start, path
    return None


def _refuse_missing_file(written: str) -> None:
    """An absolute path was meant as a file. A bare name, such as logo.png, may be only a word of the question."""
    absolute_paths = [path for path in candidate_paths(written) if ABSOLUTE_PATH.match(path)]
    if absolute_paths:
        raise InputError(f"There is no file {absolute_paths[-1]}. To send a path as text, put it in `backticks`.")


def candidate_paths(written: str) -> Iterator[str]:
    """The paths that the text may stand for, the most literal first."""
    written = written.removeprefix("& ")
    is_quoted = len(written) > 2 and written[0] == written[-1] and written[0] in "'\""
    bare = written[1:-1] if is_quoted else written
    yield bare
    with suppress(ValueError):
        if bare.startswith("file://"):
            yield url2pathname(urlsplit(bare).path)
        elif BACKSLASH_ESCAPES and not WINDOWS_DRIVE.match(bare):
            shell_words = shlex.split(written)
            if len(shell_words) == 1:
                yield shell_words[0]
    if is_quoted and "''" in bare:  # PowerShell doubles an apostrophe.
        yield bare.replace("''", "'")
