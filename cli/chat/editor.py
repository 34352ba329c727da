"""The line editor: history, completion of commands and paths, and several lines as one turn."""

import re
from collections.abc import Iterator, Mapping
from typing import get_args

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from glimmer_local.files import cache_folder
from glimmer_local.options import Strength

PATH = re.compile(r"^/(?:image|video|file|save|load) +(.*)$|(?:^|\s)((?:~|\.{0,2})/\S*)$")


class _Completer(Completer):
    def __init__(self, commands: Mapping[str, str]) -> None:
        self._commands, self._paths = commands, PathCompleter(expanduser=True)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        text = document.text_before_cursor
        if text.startswith("/") and (names := [name for name in self._commands if name.startswith(text)]):
            yield from (Completion(name, -len(text), display_meta=self._commands[name]) for name in names)
        elif typed := re.fullmatch(r"/reasoning +(\w*)", text):
            yield from (Completion(word, -len(typed[1])) for word in get_args(Strength) if word.startswith(typed[1]))
        elif path := PATH.search(text):
            yield from self._paths.get_completions(Document(path[1] or path[2] or ""), event)


def editor(commands: Mapping[str, str]) -> "PromptSession[str]":
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter")
    def _(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    output = create_output(always_prefer_tty=True)  # stdout may be a file that collects the answers
    if hasattr(output, "enable_cpr"):
        output.enable_cpr = False  # nothing here needs the cursor's place, and some terminals never tell it
    return PromptSession(
        [("bold", "> ")],
        history=_history(),
        completer=_Completer(commands),
        complete_while_typing=False,
        reserve_space_for_menu=6,
        key_bindings=keys,
        multiline=True,
        prompt_continuation="  ",
        output=output,
    )


def _history() -> History:
    path = cache_folder() / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(str(path))
