"""The most recent conversation, which is kept after each turn for `--continue`."""

import os
from typing import TYPE_CHECKING

import glimmer_local
from cli.render.terminal import Terminal, describe_error
from glimmer_local import InputError
from glimmer_local.files import cache_folder
from glimmer_local.units import MIB

if TYPE_CHECKING:
    from glimmer_local import Conversation

FILE_NAME = "last-conversation.json"
PRIVATE_MODE = 0o600
# A smaller file is replaced whole, which even a kill cannot damage. A larger one has each new turn added in place.
MIN_APPENDED_BYTES = 4 * MIB


def open_last() -> "Conversation":
    path = cache_folder() / FILE_NAME
    if not path.is_file() or path.stat().st_size == 0:
        raise InputError("There is no conversation to continue. Leave out --continue to start one.")
    return glimmer_local.Conversation.open(path)


class Keeper:
    """Follows one conversation. Of several that run at once, the last to change is the one in the file."""

    def __init__(self, terminal: Terminal, start: "Conversation") -> None:
        self._terminal = terminal
        self._path = cache_folder() / FILE_NAME
        self._latest = start
        self._written: Conversation | None = None  # what the file holds for as long as it has `_stamp`
        self._stamp: tuple[int, ...] = ()
        self._warning = ""

    def keep(self, conversation: "Conversation") -> None:
        """A failure is a warning, and the next change tries again."""
        previous = self._latest
        self._latest = conversation
        has_begun = bool(conversation.turns or previous.turns)  # Until then, the file is an earlier conversation's.
        if conversation is previous or not has_begun:
            return
        try:
            self._write(conversation)
        except Exception as error:  # The answer has been given, and nothing here may cost it.
            reason = f"Cannot write {self._path}: {error.strerror}." if isinstance(error, OSError) else None
            self._warn(reason or describe_error(error))
        else:
            self._written = conversation
            self._warning = ""

    def _write(self, conversation: "Conversation") -> None:
        if not conversation.turns:
            self._path.unlink(missing_ok=True)
        elif not self._append(conversation):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, PRIVATE_MODE))  # `save` keeps a file's mode.
            if self._path.stat().st_mode & 0o077:
                self._path.chmod(PRIVATE_MODE)
            conversation.save(self._path)
            self._stamp = _stamp_of(self._path.stat())

    def _append(self, conversation: "Conversation") -> bool:
        """Only the process that wrote a file adds to it. Any other replaces it, so two never write to the same one."""
        if self._written is None or not self._path.exists():
            return False
        with self._path.open("r+b", buffering=0) as file:
            status = os.fstat(file.fileno())
            if _stamp_of(status) != self._stamp or status.st_size < MIN_APPENDED_BYTES:
                return False
            try:
                return conversation.append_to(file, self._written)
            finally:
                self._stamp = _stamp_of(os.fstat(file.fileno()))

    def _warn(self, reason: str) -> None:
        warning = f"The conversation was not kept for --continue. {reason} --no-history turns the keeping off."
        if warning != self._warning:
            self._terminal.say(warning, "yellow", "Warning: ")
        self._warning = warning


def _stamp_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
