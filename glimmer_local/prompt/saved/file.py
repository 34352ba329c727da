"""Reads and writes the file in bounded memory. What is kept is its text and structure, up to a limit."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, get_args

from glimmer_local.errors import DoesNotFitError, GlimmerError, InputError
from glimmer_local.files import written_whole
from glimmer_local.options import Strength
from glimmer_local.prompt.saved.embedded import Spool
from glimmer_local.prompt.saved.json_stream import CHARACTER_BYTES, JsonReader, encode_json
from glimmer_local.prompt.saved.parts import Part, PartReader, require, saved_part
from glimmer_local.reserve import Reserve
from glimmer_local.units import MIB, format_bytes

FORMAT = "glimmer-conversation"
FIRST_VERSION = 1  # It is written whenever it can be, so that older releases can open the file.
DOCUMENTS_VERSION = 2  # It adds the `file` part, for a PDF or a TIFF of several pages.
MAX_FILE_MB = 512
MAX_FILE_BYTES = MAX_FILE_MB * 10**6
MAX_KEPT_BYTES = 64 * MIB  # 16 million characters, which is thirty times what a context of 128K holds
MESSAGE_INDENT = "\n  "  # This and the next are as `encode_json` lays the file out, with its messages last.
ENDING = b"\n ]\n}"


@dataclass(frozen=True)
class Turn:
    """A user's question, and the model's answer and reasoning."""

    question: tuple[Part, ...]
    content: str
    reasoning: str


class Contents(NamedTuple):
    system: str | None
    reasoning: Strength | None
    turns: tuple[Turn, ...]


def as_messages(system: str | None, turns: Sequence[Turn], convert: Callable[[Part], Part]) -> list[dict[str, Any]]:
    """The file and the Python API have messages of the same shape, but for the parts, which `convert` makes."""
    messages: list[dict[str, Any]] = []
    if system:
        messages.append({"role": "system", "content": system})
    for turn in turns:
        messages.append({"role": "user", "content": [convert(part) for part in turn.question]})
        messages.append({"role": "assistant", "content": turn.content, "reasoning_content": turn.reasoning})
    return messages


def write_file(path: str | os.PathLike[str], contents: Contents) -> None:
    saved = {
        "format": FORMAT,
        "version": _version_for(contents.turns),
        "reasoning": contents.reasoning,
        "messages": as_messages(contents.system, contents.turns, saved_part),
    }
    try:
        with written_whole(Path(path).expanduser()) as file:
            nbytes = 0
            for piece in encode_json(saved):
                nbytes += file.write(piece.encode())
                _check_size(nbytes)
    except OSError as error:
        raise GlimmerError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error


def append_turns(file: BinaryIO, saved: Contents, contents: Contents) -> bool:
    """Turns an unbuffered file that `write_file` wrote of `saved` into what it would write of `contents`.

    If that takes more than adding turns, it returns False. Then, and after an error, the file is as it was.
    """
    count = len(saved.turns)
    if not count or contents._replace(turns=contents.turns[:count]) != saved:
        return False
    if _version_for(contents.turns) != _version_for(saved.turns):
        return False
    start = file.seek(-len(ENDING), os.SEEK_END)
    try:
        for piece in _appended_pieces(contents.turns[count:]):
            _write_all(file, piece)
            _check_size(file.tell())
    except BaseException:  # Ctrl-C too
        file.seek(start)
        _write_all(file, ENDING)
        file.truncate()
        raise
    return True


def _appended_pieces(turns: Sequence[Turn]) -> Iterator[bytes]:
    for message in as_messages(None, turns, saved_part):
        yield f",{MESSAGE_INDENT}".encode()
        yield from map(str.encode, encode_json(message, MESSAGE_INDENT))
    yield ENDING


def _write_all(file: BinaryIO, data: bytes) -> None:
    """On a disk that is filling up, an unbuffered file takes a part, and raises only on the next write."""
    while data:
        data = data[file.write(data) :]


def _version_for(turns: Sequence[Turn]) -> int:
    has_documents = any(part.get("type") == "file" for turn in turns for part in turn.question)
    return DOCUMENTS_VERSION if has_documents else FIRST_VERSION


def _check_size(nbytes: int) -> None:
    if nbytes > MAX_FILE_BYTES:
        raise InputError(f"With its images this conversation is over {MAX_FILE_MB} MB. Shorten it first.")


def read_file(path: str | os.PathLike[str], max_bytes: float, reserve: Reserve) -> Contents:
    """`max_bytes` limits the memory that the result keeps. A long string takes twice its share as it is joined."""
    kept_bytes = 0

    def charge(nbytes: int) -> None:
        nonlocal kept_bytes
        kept_bytes += nbytes
        if kept_bytes > max_bytes:
            raise DoesNotFitError(
                f"{path} has more text and messages than the {format_bytes(max_bytes)} allowed for them, which is "
                f"about {int(max_bytes) // CHARACTER_BYTES:,} characters. Remove its older messages."
            )

    try:
        with Path(path).expanduser().open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise ValueError(f"it is over {MAX_FILE_MB} MB")
            saved = JsonReader(file, charge, {"base64": Spool().append}, MAX_FILE_BYTES).read()
        return _read_contents(saved, PartReader(charge, reserve))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"Cannot open {path} as a conversation: it is not UTF-8 or UTF-16 text.") from error
    except (ValueError, KeyError, TypeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"Cannot open {path} as a conversation: {reason}.") from error


def _read_contents(saved: Any, parts: PartReader) -> Contents:
    """A malformed file raises a built-in error, whose text `read_file` gives as the reason."""
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError(f'it has no "format": "{FORMAT}"')
    version = saved["version"]
    if version not in (FIRST_VERSION, DOCUMENTS_VERSION):
        shown = version if isinstance(version, int | float) else "not a number"
        raise ValueError(f"its version is {shown}. This glimmer reads 1 and 2, so it may need a newer glimmer")
    messages = [require(message, dict, "a message") for message in require(saved["messages"], list, '"messages"')]
    system = None
    if messages and messages[0]["role"] == "system":
        system = require(messages.pop(0)["content"], str, "the system prompt")
    roles = [message["role"] for message in messages]
    if roles != ["user", "assistant"] * (len(messages) // 2):
        raise ValueError("its messages do not take turns")
    if saved["reasoning"] not in (None, *get_args(Strength)):
        raise ValueError(f'its "reasoning" should be null or one of {", ".join(get_args(Strength))}')
    pairs = zip(messages[::2], messages[1::2], strict=True)
    turns = tuple(_read_turn(question, answer, parts) for question, answer in pairs)
    return Contents(system, saved["reasoning"], turns)


def _read_turn(question: Mapping[str, Any], answer: Mapping[str, Any], parts: PartReader) -> Turn:
    return Turn(
        question=tuple(parts.read(part) for part in require(question["content"], list, "a user's content")),
        content=require(answer["content"], str, "an answer"),
        reasoning=require(answer["reasoning_content"], str, "an answer's reasoning"),
    )
