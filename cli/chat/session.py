"""A conversation in a terminal, and its commands."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

from cli.chat.attaching import open_attachments
from cli.chat.dragged import extract_files, split_pages, unquote_path
from cli.chat.editor import make_editor
from cli.render.reply import context_used, show_reply, status_line
from cli.render.report import table
from cli.render.terminal import Terminal, describe_error
from glimmer_local import AttachmentKind, ContextError, Conversation, InputError, Model, RequestKeywords
from glimmer_local.options import Strength
from glimmer_local.units import MIB, format_bytes

KEYS_HELP = """Alt-Enter, or a \\ before Enter, starts a new line. Tab completes.
Drop a file here to attach it. Ctrl-C stops a reply; Ctrl-D leaves."""
FULL_CONTEXT_ADVICE = "/trim forgets the older half of the conversation and /clear all of it. /save keeps it first."
NEARLY_FULL = 0.9  # of the context
MIN_SIMILARITY = 0.72  # by difflib's measure, between a mistyped command and the one that is suggested
RECAP_CHARACTERS = 200
SYNONYMS = {"/quit": "/exit", "/bye": "/exit", "/reset": "/clear", "/new": "/clear", "/pdf": "/file", "/?": "/help"}
PASTE_ADVICE = "Paste text as you would anywhere, and drop a file here to attach it."
# What /load may keep beyond the budget's spare part. The plan leaves the runtime more than twice this to grow by.
LOAD_ALLOWANCE_BYTES = 16 * MIB

Part = Mapping[str, Any]  # of a message's content


class Command(NamedTuple):
    argument: str  # as /help shows it
    meaning: str
    run: Callable[[str], None]


class Session:
    """A turn joins the conversation only once it has been answered, so a failed or stopped one changes nothing."""

    def __init__(
        self,
        model: Model,
        terminal: Terminal,
        conversation: Conversation,
        request: RequestKeywords,
        as_json: bool,
        attached: Sequence[Part],
        file: Path | None,
    ) -> None:
        self._model = model
        self._terminal = terminal
        self._conversation = conversation
        self._request = request
        self._as_json = as_json
        self._attached = list(attached)  # for the next message
        self._file = file  # that the conversation came from or was last saved to
        self._unanswered: tuple[Part, ...] = ()  # the last question, if it failed or was stopped
        self._replaced: Conversation | None = None  # by /clear, /load or /trim. /undo restores it until the next turn.
        self._commands = {
            "/image": Command("FILE", "Attach an image to the next message", self._attach_command("image")),
            "/video": Command("FILE", "Attach a video", self._attach_command("video")),
            "/file": Command("FILE", "Attach text or a PDF; it may end in --pages 1-3", self._attach_command("file")),
            "/system": Command("[TEXT]", "Show or set the system prompt; `default` removes it", self._set_system),
            "/reasoning": Command("[LEVEL]", "Show or set it: low, medium, high or xhigh", self._set_reasoning),
            "/memory": Command("", "Show where memory has gone", self._show_memory),
            "/retry": Command("", "Ask the last question again", self._retry),
            "/undo": Command("", "Take back the last attachment, turn, /clear, /load or /trim", self._undo),
            "/trim": Command("", "Forget the older half of the conversation", self._trim),
            "/clear": Command("", "Start again", self._clear),
            "/save": Command("[FILE]", "Save the conversation, with its images", self._save),
            "/load": Command("FILE", "Continue a saved one", self._load),
            "/help": Command("", "Show this", self._show_help),
            "/exit": Command("", "Leave", self._exit),
        }
        self._editor = make_editor({name: command.meaning for name, command in self._commands.items()})

    def run(self) -> None:
        self._note("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.")
        self._recap()
        while True:
            try:
                self._handle(self._editor.prompt())
            except EOFError:
                return
            except KeyboardInterrupt:
                self._terminal.end_progress()
            except ContextError as error:
                self._terminal.error(str(error))
                if self._conversation.turns:
                    self._note(f"{FULL_CONTEXT_ADVICE} Then /retry.")
            except Exception as error:  # Nothing in one turn may cost the conversation.
                self._terminal.error(describe_error(error))

    def _handle(self, line: str) -> None:
        """A line is a command, or a message that may name files to attach."""
        first_word, *rest = line.split(maxsplit=1) or [""]
        if first_word in self._commands:
            self._commands[first_word].run(rest[0].strip() if rest else "")
            return
        files, text = extract_files(line)
        if not files and re.fullmatch(r"/[\w?]*", first_word):
            raise InputError(f"There is no command {first_word}. {self._suggest(first_word.lower())}")
        try:
            self._attach(files)
        except InputError as error:
            raise InputError(f"{error} To send a path as text, put it in `backticks`.") from error
        # A line of nothing but files waits for its question. An empty line then sends them without one.
        if text.strip() or (self._attached and not files):
            question = (*self._attached, {"type": "text", "text": text})
            self._attached = []
            self._unanswered = question
            self._ask(self._conversation, question)

    def _suggest(self, typed: str) -> str:
        if typed == "/paste":
            return PASTE_ADVICE
        if typed in SYNONYMS:
            return f"Did you mean {SYNONYMS[typed]}?"
        completions = [name for name in self._commands if name.startswith(typed)]
        if len(completions) == 1:
            return f"Did you mean {completions[0]}?"
        if similar := get_close_matches(typed, self._commands, n=1, cutoff=MIN_SIMILARITY):
            return f"Did you mean {similar[0]}?"
        return "/help lists them."

    def _ask(self, history: Conversation, question: tuple[Part, ...]) -> None:
        request = self._request | {"reasoning": history.reasoning}
        try:
            events = self._model.stream(history.messages(question), **request)
            reply = show_reply(events, self._model, self._terminal, self._as_json)
        except KeyboardInterrupt:
            self._note("\nStopped. /retry asks again.")
            return
        self._conversation = history.answered(question, reply)
        self._unanswered = ()
        self._replaced = None
        self._note(status_line(reply, self._model) + "\n")
        if context_used(reply) > NEARLY_FULL * self._model.context:
            self._terminal.say(f"The context is all but full. {FULL_CONTEXT_ADVICE}", "yellow")

    def _attach_command(self, kind: AttachmentKind) -> Callable[[str], None]:
        def run(argument: str) -> None:
            if not argument:
                raise InputError(f"Give a path, as in /{kind} ~/Downloads/...")
            path, pages = split_pages(argument)
            self._attach([(kind, unquote_path(path))], pages)

        return run

    def _attach(self, files: Sequence[tuple[AttachmentKind, str]], pages: str | None = None) -> None:
        """Attaches all of them or none, so that a line that is corrected and sent again attaches nothing twice."""
        parts = open_attachments(files, pages, text_only=False)
        for part in parts:
            if part["type"] != "text":
                self._model.check([{"role": "user", "content": [part]}])
        self._attached += parts
        for (_, path), part in zip(files, parts, strict=True):
            self._note(f"Attached {Path(path).name} ({_describe_size(part)}).")

    def _set_system(self, text: str) -> None:
        if text:
            self._conversation = replace(self._conversation, system=None if text == "default" else text)
        self._note(f"System prompt: {self._conversation.system or 'the default'}")

    def _set_reasoning(self, level: str) -> None:
        if level in get_args(Strength):
            self._conversation = replace(self._conversation, reasoning=cast(Strength, level))
        elif level:
            raise InputError(f"Reasoning is one of {', '.join(get_args(Strength))}.")
        self._note(f"Reasoning: {self._conversation.reasoning or 'the default'}")

    def _show_memory(self, _: str) -> None:
        model = self._model
        plan = model.plan
        planned = plan.resident_bytes | {"transient": max(plan.transient_bytes.values())}
        rows = [[part.replace("_", " "), format_bytes(nbytes), ""] for part, nbytes in planned.items() if nbytes]
        rows.append(["peak", format_bytes(plan.peak_bytes), format_bytes(model.peak_bytes)])
        rows.append(["now", "", format_bytes(model.resident_bytes)])
        rows.append(["budget", format_bytes(model.budget_bytes), ""])
        self._terminal.console.print(table(["", ">Planned", ">Measured"], rows))

    def _retry(self, _: str) -> None:
        if self._unanswered:
            self._ask(self._conversation, self._unanswered)
        elif self._conversation.turns:
            self._ask(self._without_last_turn(), self._conversation.turns[-1].question)
        else:
            raise InputError("There is nothing to ask again.")

    def _undo(self, _: str) -> None:
        if self._attached:
            self._attached.pop()
            self._note("Removed the last attachment.")
            return
        if self._replaced is not None:
            self._conversation = self._replaced
        elif self._conversation.turns:
            self._conversation = self._without_last_turn()
        else:
            raise InputError("There is nothing to undo.")
        self._replaced = None
        self._unanswered = ()
        self._note(f"Undone. The conversation has {self._turn_count()}.")

    def _trim(self, _: str) -> None:
        turns = self._conversation.turns
        forgotten = (len(turns) + 1) // 2
        self._replace_conversation(replace(self._conversation, turns=turns[forgotten:]))
        self._note(f"Forgot the oldest {forgotten}. The conversation has {self._turn_count()}.")

    def _clear(self, _: str) -> None:
        self._replace_conversation(replace(self._conversation, turns=()))
        self._attached = []
        self._file = None
        self._note("Cleared. /undo brings it back.")

    def _save(self, argument: str) -> None:
        path = Path(unquote_path(argument)).expanduser() if argument else self._file
        if path is None:
            raise InputError("Give a name, as in /save chat.json")
        if path != self._file and path.exists() and not self._terminal.confirm(f"{path} exists. Replace it?"):
            self._note("Not saved.")
            return
        self._conversation.save(path)
        self._file = path
        self._note(f"Saved {self._turn_count()} to {path}. Continue with --resume.")

    def _load(self, argument: str) -> None:
        if not argument:
            raise InputError("Give a name, as in /load chat.json")
        path = Path(unquote_path(argument)).expanduser()
        # A long string takes twice its size as it is read.
        max_bytes = min(Conversation.MAX_BYTES, self._model.spare_bytes / 2 + LOAD_ALLOWANCE_BYTES)
        self._replace_conversation(Conversation.open(path, max_bytes))
        self._file = path
        self._unanswered = ()
        self._recap()

    def _show_help(self, _: str) -> None:
        rows = [[f"{name} {command.argument}", command.meaning] for name, command in self._commands.items()]
        self._terminal.console.print(table(None, rows))
        self._terminal.console.print(KEYS_HELP, style="dim")

    def _exit(self, _: str) -> None:
        raise EOFError  # as Ctrl-D does

    def _without_last_turn(self) -> Conversation:
        return replace(self._conversation, turns=self._conversation.turns[:-1])

    def _replace_conversation(self, conversation: Conversation) -> None:
        self._replaced = self._conversation
        self._conversation = conversation

    def _recap(self) -> None:
        if turns := self._conversation.turns:
            last_answer = " ".join(turns[-1].content[: 2 * RECAP_CHARACTERS].split())
            self._note(f"Continuing after {self._turn_count()}. The last answer: {last_answer[:RECAP_CHARACTERS]}")

    def _turn_count(self) -> str:
        count = len(self._conversation.turns)
        return "1 turn" if count == 1 else f"{count} turns"

    def _note(self, text: str) -> None:
        self._terminal.say(text, "dim")


def _describe_size(part: Part) -> str:
    attached = part[part["type"]]
    if part["type"] == "text":
        return f"{len(attached):,} characters"
    if part["type"] != "file":
        return f"{attached.width} x {attached.height}"
    pages = "1 page" if attached.page_count == 1 else f"{attached.page_count:,} pages"
    return pages if len(attached.pages) == attached.page_count else f"{len(attached.pages):,} of {pages}"
