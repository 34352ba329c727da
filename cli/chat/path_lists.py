"""The files that the argument of /image, /video or /file names: one path, several, or patterns such as *.jpg."""

import glob
import os
import re
from itertools import islice

from cli.chat.dragged import MAX_PATH_WORDS, WORD, candidate_paths, unquote_path
from glimmer_local import InputError

MAX_FILES = 200  # Each large image keeps a temporary file open, and macOS lets a process open 256.
WILDCARD = re.compile(r"[*?]|\[.+\]")


def expand_paths(argument: str) -> list[str]:
    """The paths in the order given, with each pattern's matches in order of name. Every one must name something."""
    if paths := _literal(argument):
        return paths
    words = list(WORD.finditer(argument))
    paths = []
    first = 0
    while first < len(words):
        # A path with spaces and no quotes is several words. The longest is tried first, and a name before a pattern.
        lasts = range(min(first + MAX_PATH_WORDS, len(words)) - 1, first - 1, -1)
        runs = {last: argument[words[first].start() : words[last].end()] for last in lasts}
        found = ((last, find(run)) for find in (_literal, _matches) for last, run in runs.items())
        last, matches = next(((last, matches) for last, matches in found if matches), (first, []))
        if not matches:
            raise _not_found_error(argument[words[first].start() :], words[first][0])
        paths += matches
        if len(paths) > MAX_FILES:
            raise InputError(f"That is over {MAX_FILES} files. Choose fewer, or ask about each with `glimmer batch`.")
        first = last + 1
    return paths


def _literal(written: str) -> list[str]:
    """A folder is not a file, but a pipe is."""
    path = unquote_path(written)
    full_path = os.path.expanduser(path)  # noqa: PTH111 (pathlib raises on text that is no path)
    return [path] if os.path.exists(full_path) and not os.path.isdir(full_path) else []  # noqa: PTH110, PTH112


def _matches(written: str) -> list[str]:
    """Brackets are first taken as part of a name, as in `[2024] trip/*.jpg`, and then as a set of characters."""
    for path in filter(WILDCARD.search, candidate_paths(written)):
        pattern = os.path.expanduser(path)  # noqa: PTH111 (as above)
        for spelling in (pattern.replace("[", "[[]"), pattern):
            files = filter(os.path.isfile, glob.iglob(spelling, recursive=True))  # noqa: PTH207 (it may be absolute)
            if matches := sorted(islice(files, MAX_FILES + 1)):
                return matches
    return []


def _not_found_error(rest: str, word: str) -> InputError:
    """A word without a suffix is probably the start of a name with spaces, so the rest of the line is named."""
    written = word if "." in word[-6:] or word[-1] in "'\"*/" else rest
    path = unquote_path(written)
    if os.path.isdir(os.path.expanduser(path)):  # noqa: PTH111, PTH112 (as above)
        problem = f"{path} is a folder. Give a pattern such as {os.path.join(path, '*')}."  # noqa: PTH118
    elif "*" in path:
        problem = f"No file matches {path}."
    else:
        problem = f"There is no file {path}."
    return InputError(f"{problem} Nothing was attached.")
