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

FORMAT, VERSION = "glimmer-conversation", 1
MAX_FILE_BYTES = 512 * 10**6
Part = Mapping[str, Any]  # of a message's content, in the Python API's shape


@dataclass(frozen=True)
class Turn:
    question: tuple[Part, ...]
    content: str
    reasoning: str


@dataclass(frozen=True)
class Conversation:
    system: str | None = None
    reasoning: Strength | None = None
    turns: tuple[Turn, ...] = ()

    def messages(self, question: tuple[Part, ...] = ()) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.system}] if self.system else []
        for turn in self.turns:
            messages.append({"role": "user", "content": list(turn.question)})
            messages.append({"role": "assistant", "content": turn.content, "reasoning_content": turn.reasoning})
        return [*messages, {"role": "user", "content": list(question)}] if question else messages

    def answered(self, question: tuple[Part, ...], reply: Reply) -> "Conversation":
        return replace(self, turns=(*self.turns, Turn(question, reply.content, reply.reasoning)))

    def save(self, path: str | PathLike[str]) -> None:
        """Images are encoded one at a time, as they are written."""
        saved = {"format": FORMAT, "version": VERSION, "reasoning": self.reasoning, "messages": self.messages()}
        try:
            with written_whole(Path(path).expanduser()) as file:
                nbytes = 0
                for piece in json.JSONEncoder(indent=1, default=_stored).iterencode(saved):
                    if (nbytes := nbytes + file.write(piece.encode())) > MAX_FILE_BYTES:
                        raise InputError(f"With its images this conversation is over {MAX_FILE_BYTES // 10**6} MB.")
        except OSError as error:
            raise GlimmerError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error

    @classmethod
    def open(cls, path: str | PathLike[str]) -> "Conversation":
        try:
            with Path(path).expanduser().open("rb") as file:
                if fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                    raise ValueError(f"it is over {MAX_FILE_BYTES // 10**6} MB")
                saved = json.load(file)
            if not isinstance(saved, dict) or saved.get("format") != FORMAT:
                raise ValueError(f'it has no "format": "{FORMAT}"')
            if saved["version"] != VERSION:
                raise ValueError(f"its version is {saved['version']!r}, not {VERSION}. It may need a newer glimmer")
            return _conversation(saved)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise InputError(f"Cannot open {path} as a conversation: {reason}.") from error


def _stored(attachment: object) -> object:
    if isinstance(attachment, Video):
        return str(attachment.path)
    if isinstance(attachment, Picture) and isinstance(attachment.source, Snapshot):
        return {
            "name": Path(attachment.name).name,
            "base64": base64.b64encode(attachment.source.rewound().read()).decode(),
        }
    raise InputError("Only images that came from a file or from bytes can be saved.")


def _conversation(saved: dict[str, Any]) -> Conversation:
    messages, system = list(saved["messages"]), None
    if messages and messages[0]["role"] == "system":
        system = _text(messages.pop(0)["content"])
    if [message["role"] for message in messages] != ["user", "assistant"] * (len(messages) // 2):
        raise ValueError("its messages do not take turns")
    if saved["reasoning"] not in (None, *get_args(Strength)):
        raise ValueError("its reasoning strength is unknown")
    turns = (
        Turn(tuple(map(_part, question["content"])), _text(answer["content"]), _text(answer["reasoning_content"]))
        for question, answer in zip(messages[::2], messages[1::2], strict=True)
    )
    return Conversation(system, saved["reasoning"], tuple(turns))


def _part(part: dict[str, Any]) -> Part:
    if part["type"] == "image":
        picture = Picture.open(base64.b64decode(part["image"]["base64"]))
        return {"type": "image", "image": replace(picture, name=_text(part["image"]["name"]))}
    if part["type"] == "video":
        return {"type": "video", "video": Video.open(_text(part["video"]))}
    return {"type": "text", "text": _text(part["text"])}


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{type(value).__name__} stands where text should")
    return value
