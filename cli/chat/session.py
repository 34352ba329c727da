"""A conversation in a terminal, and its commands."""

import re
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from cli.chat.dragged import dragged, typed_path
from cli.chat.editor import editor
from cli.render.reply import show_reply, status_line
from cli.render.report import table
from cli.render.terminal import Terminal
from glimmer_local import ContextError, GlimmerError, InputError
from glimmer_local.media.attachments import Kind, attachment
from glimmer_local.options import Strength
from glimmer_local.prompt.conversation import Conversation, Part
from glimmer_local.units import format_bytes

if TYPE_CHECKING:
    from glimmer_local.engine.model import Model

KEYS = """Alt-Enter, or a \\ before Enter, starts a new line. Tab completes.
Drop an image or a video here to attach it. Ctrl-C stops a reply; Ctrl-D leaves."""
WAY_ON = "/trim forgets the older half of the conversation and /clear all of it. /save keeps it first."


class Session:
    """A turn joins the conversation only once it has been answered, so a failed or stopped one changes nothing."""

    def __init__(
        self, model: "Model", terminal: Terminal, conversation: Conversation, request: dict[str, Any], as_json: bool
    ) -> None:
        self._model, self._terminal, self._request, self._as_json = model, terminal, request, as_json
        self.conversation = conversation
        self.file: Path | None = None  # that it came from or was last saved to
        self.attached: list[Part] = []  # for the next message
        self._unanswered: tuple[Part, ...] = ()
        self._replaced: Conversation | None = None  # by /clear, /load or /trim, until the next turn
        self._commands: dict[str, tuple[str, str, Callable[[str], None]]] = {
            "/image": ("FILE", "Attach an image to the next message", lambda path: self._attach_typed("image", path)),
            "/video": ("FILE", "Attach a video", lambda path: self._attach_typed("video", path)),
            "/file": ("FILE", "Attach a text file", lambda path: self._attach_typed("file", path)),
            "/system": ("[TEXT]", "Show or set the system prompt; `default` removes it", self._system),
            "/reasoning": ("[LEVEL]", "Show or set it: low, medium, high or xhigh", self._reasoning),
            "/memory": ("", "Show where memory has gone", self._memory),
            "/retry": ("", "Ask the last question again", self._retry),
            "/undo": ("", "Take back the last attachment, turn, /clear, /load or /trim", self._undo),
            "/trim": ("", "Forget the older half of the conversation", self._trim),
            "/clear": ("", "Start again", self._clear),
            "/save": ("[FILE]", "Save the conversation, with its images", self._save),
            "/load": ("FILE", "Continue a saved one", self._load),
            "/help": ("", "Show this", self._help),
            "/exit": ("", "Leave", self._exit),
        }
        self._editor = editor({name: meaning for name, (_, meaning, _) in self._commands.items()})

    def run(self) -> None:
        self._note("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.")
        self._recap()
        while True:
            try:
                self._take(self._editor.prompt())
            except EOFError:
                return
            except KeyboardInterrupt:
                self._terminal.end_progress()
            except ContextError as error:
                self._terminal.error(str(error))
                self._note(f"{WAY_ON} Then /retry." if self.conversation.turns else "")
            except Exception as error:  # nothing in one turn may cost the conversation
                self._terminal.error(
                    str(error) if isinstance(error, GlimmerError) else f"{type(error).__name__}: {error}"
                )

    def _take(self, line: str) -> None:
        name, argument = (*line.split(maxsplit=1), "", "")[:2]
        if name in self._commands:
            self._commands[name][2](argument.strip())
            return
        files, text = dragged(line)
        if not files and re.fullmatch(r"/[\w?]*", name):
            (likeliest,) = get_close_matches(name.lower(), self._commands, 1, 0.55) or ["/help"]
            raise InputError(f"There is no command {name}. Did you mean {likeliest}?")
        for kind, path in files:
            self._attach(kind, path)
        if text.strip() or (self.attached and not files):
            question, self.attached = (*self.attached, {"type": "text", "text": text}), []
            self._ask(self.conversation, question)

    def _ask(self, conversation: Conversation, question: tuple[Part, ...]) -> None:
        self._unanswered = question if conversation is self.conversation else ()
        try:
            events = self._model.stream(
                conversation.messages(question), **self._request | {"reasoning": conversation.reasoning}
            )
            reply = show_reply(events, self._model, self._terminal, self._as_json)
        except KeyboardInterrupt:
            self._note("\nStopped. /retry asks again.")
            return
        self.conversation, self._unanswered, self._replaced = conversation.answered(question, reply), (), None
        self._note(status_line(reply, self._model) + "\n")
        if reply.usage.prompt_tokens + reply.usage.completion_tokens > 0.9 * self._model.context:
            self._terminal.say(f"The context is all but full. {WAY_ON}", "yellow")

    def _attach_typed(self, kind: Kind, argument: str) -> None:
        if not argument:
            raise InputError(f"Give a path, as in /{kind} ~/Downloads/...")
        self._attach(kind, typed_path(argument))

    def _attach(self, kind: Kind, path: str) -> None:
        part = attachment(kind, path)
        if kind == "file":
            about = f"{len(part['text']):,} characters"
        else:
            self._model.check([{"role": "user", "content": [part]}])
            about = f"{part[kind].width} x {part[kind].height}"
        self.attached.append(part)
        self._note(f"Attached {Path(path).name} ({about}).")

    def _system(self, text: str) -> None:
        if text:
            self.conversation = replace(self.conversation, system=None if text == "default" else text)
        self._note(f"System prompt: {self.conversation.system or 'the default'}")

    def _reasoning(self, level: Any) -> None:
        if level and level not in get_args(Strength):
            raise InputError(f"Reasoning is one of {', '.join(get_args(Strength))}.")
        self.conversation = replace(self.conversation, reasoning=level or self.conversation.reasoning)
        self._note(f"Reasoning: {self.conversation.reasoning or 'the default'}")

    def _memory(self, _: str) -> None:
        model, plan = self._model, self._model.plan
        planned = plan.resident_bytes | {"transient": max(plan.transient_bytes.values()), "peak": plan.peak_bytes}
        measured = {"peak": format_bytes(model.peak_bytes), "now": format_bytes(model.resident_bytes)}
        rows = [[part.replace("_", " "), format_bytes(n), measured.get(part, "")] for part, n in planned.items() if n]
        rows += [["now", "", measured["now"]], ["budget", format_bytes(model.budget_bytes), ""]]
        self._terminal.console.print(table(["", ">Planned", ">Measured"], rows))

    def _retry(self, _: str) -> None:
        if self._unanswered:
            self._ask(self.conversation, self._unanswered)
        elif turns := self.conversation.turns:
            self._ask(replace(self.conversation, turns=turns[:-1]), turns[-1].question)
        else:
            raise InputError("There is nothing to ask again.")

    def _undo(self, _: str) -> None:
        if self.attached:
            self.attached.pop()
            self._note("Removed the last attachment.")
            return
        if not self._replaced and not self.conversation.turns:
            raise InputError("There is nothing to undo.")
        self.conversation = self._replaced or replace(self.conversation, turns=self.conversation.turns[:-1])
        self._replaced, self._unanswered = None, ()
        self._note(f"Undone. The conversation has {self._length()}.")

    def _trim(self, _: str) -> None:
        turns = self.conversation.turns
        self._replace(replace(self.conversation, turns=turns[(len(turns) + 1) // 2 :]))
        self._note(f"Forgot the oldest {(len(turns) + 1) // 2}. The conversation has {self._length()}.")

    def _clear(self, _: str) -> None:
        self._replace(replace(self.conversation, turns=()))
        self.attached, self.file = [], None
        self._note("Cleared. /undo brings it back.")

    def _save(self, argument: str) -> None:
        path = Path(typed_path(argument)).expanduser() if argument else self.file
        if path is None:
            raise InputError("Give a name, as in /save chat.json")
        if path != self.file and path.exists() and not self._terminal.confirm(f"{path} exists. Replace it?"):
            self._note("Not saved.")
            return
        self.conversation.save(path)
        self.file = path
        self._note(f"Saved {self._length()} to {path}. Continue with --resume.")

    def _load(self, argument: str) -> None:
        if not argument:
            raise InputError("Give a name, as in /load chat.json")
        self._replace(Conversation.open(path := Path(typed_path(argument)).expanduser()))
        self.file, self._unanswered = path, ()
        self._recap()

    def _help(self, _: str) -> None:
        rows = [[f"{name} {argument}", meaning] for name, (argument, meaning, _) in self._commands.items()]
        self._terminal.console.print(table(None, rows))
        self._terminal.console.print(KEYS, style="dim")

    def _exit(self, _: str) -> None:
        raise EOFError

    def _replace(self, conversation: Conversation) -> None:
        self._replaced, self.conversation = self.conversation, conversation

    def _recap(self) -> None:
        if turns := self.conversation.turns:
            self._note(
                f"Continuing after {self._length()}. The last answer: {' '.join(turns[-1].content.split())[:200]}"
            )

    def _length(self) -> str:
        return f"{len(self.conversation.turns)} turn{'s' * (len(self.conversation.turns) != 1)}"

    def _note(self, text: str) -> None:
        if text:
            self._terminal.say(text, "dim")
