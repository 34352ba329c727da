"""A conversation, and the file that it is saved in: versioned JSON that carries its images and names its videos."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike, fstat
from pathlib import Path
from typing import Any, get_args

from glimmer_local.errors import GlimmerError, InputError
from glimmer_local.events import Reply
from glimmer_local.media.picture import Picture
from glimmer_local.media.snapshot import Snapshot
from glimmer_local.media.video import Video
from glimmer_local.options import Strength
from offload.atomic import written_whole

FORMAT = "glimmer-conversation"
VERSION = 1
MAX_FILE_MB = 512
MAX_FILE_BYTES = MAX_FILE_MB * 10**6

Part = Mapping[str, Any]  # one part of a message's content, in the Python API's shape


@dataclass(frozen=True)
class Turn:
    """A user's question, and the model's answer and reasoning."""

    question: tuple[Part, ...]
    content: str
    reasoning: str


@dataclass(frozen=True)
class Conversation:
    system: str | None = None
    reasoning: Strength | None = None
    turns: tuple[Turn, ...] = ()

    def messages(self, question: tuple[Part, ...] = ()) -> list[dict[str, Any]]:
        """The history in the Python API's shape, followed by a new question if there is one."""
        messages: list[dict[str, Any]] = []
        if self.system:
            messages.append({"role": "system", "content": self.system})
        for turn in self.turns:
            messages.append({"role": "user", "content": list(turn.question)})
            messages.append({"role": "assistant", "content": turn.content, "reasoning_content": turn.reasoning})
        if question:
            messages.append({"role": "user", "content": list(question)})
        return messages

    def answered(self, question: tuple[Part, ...], reply: Reply) -> "Conversation":
        """This conversation with one more turn."""
        turn = Turn(question, reply.content, reply.reasoning)
        return replace(self, turns=(*self.turns, turn))

    def save(self, path: str | PathLike[str]) -> None:
        """Images are encoded one at a time, as they are written."""
        saved = {"format": FORMAT, "version": VERSION, "reasoning": self.reasoning, "messages": self.messages()}
        encoder = json.JSONEncoder(indent=1, default=_encode_attachment)
        try:
            with written_whole(Path(path).expanduser()) as file:
                nbytes = 0
                for piece in encoder.iterencode(saved):
                    nbytes += file.write(piece.encode())
                    if nbytes > MAX_FILE_BYTES:
                        raise InputError(f"With its images this conversation is over {MAX_FILE_MB} MB.")
        except OSError as error:
            raise GlimmerError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error

    @classmethod
    def open(cls, path: str | PathLike[str]) -> "Conversation":
        try:
            with Path(path).expanduser().open("rb") as file:
                if fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                    raise ValueError(f"it is over {MAX_FILE_MB} MB")
                saved = json.load(file)
            return _read_conversation(saved)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise InputError(f"Cannot open {path} as a conversation: {reason}.") from error


def _encode_attachment(attachment: object) -> object:
    if isinstance(attachment, Video):
        return str(attachment.path)
    if isinstance(attachment, Picture) and isinstance(attachment.source, Snapshot):
        data = attachment.source.rewound().read()
        return {"name": Path(attachment.name).name, "base64": base64.b64encode(data).decode()}
    raise InputError("Only images that came from a file or from bytes can be saved.")


def _read_conversation(saved: Any) -> Conversation:
    """A malformed file raises a built-in error, whose text `Conversation.open` gives as the reason."""
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError(f'it has no "format": "{FORMAT}"')
    if saved["version"] != VERSION:
        raise ValueError(f"its version is {saved['version']!r}, not {VERSION}. It may need a newer glimmer")
    messages = list(saved["messages"])
    system = None
    if messages and messages[0]["role"] == "system":
        system = _require_text(messages.pop(0)["content"])
    roles = [message["role"] for message in messages]
    if roles != ["user", "assistant"] * (len(messages) // 2):
        raise ValueError("its messages do not take turns")
    if saved["reasoning"] not in (None, *get_args(Strength)):
        raise ValueError("its reasoning strength is unknown")
    turns = tuple(map(_read_turn, messages[::2], messages[1::2]))
    return Conversation(system, saved["reasoning"], turns)


def _read_turn(question: dict[str, Any], answer: dict[str, Any]) -> Turn:
    return Turn(
        question=tuple(_read_part(part) for part in question["content"]),
        content=_require_text(answer["content"]),
        reasoning=_require_text(answer["reasoning_content"]),
    )


def _read_part(part: dict[str, Any]) -> Part:
    if part["type"] == "image":
        picture = Picture.open(base64.b64decode(part["image"]["base64"]))
        return {"type": "image", "image": replace(picture, name=_require_text(part["image"]["name"]))}
    if part["type"] == "video":
        return {"type": "video", "video": Video.open(_require_text(part["video"]))}
    return {"type": "text", "text": _require_text(part["text"])}


def _require_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{type(value).__name__} stands where text should")
    return value
