"""Messages, progress and failures, all on stderr. Text from files, users and models is never markup or escapes."""

import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer
from rich import progress
from rich.console import Console
from rich.text import Text

from glimmer_local import GlimmerError, Progress, load
from glimmer_local.units import format_bytes

if TYPE_CHECKING:
    from glimmer_local.engine.model import Model

PHASES = {
    "download": "Downloading",
    "load": "Loading",
    "vision": "Looking",
    "prefill": "Reading the prompt",
    "quantize": "Quantizing",
    "bench": "Measuring",
}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Control characters spelled out, so that nothing can move the cursor or retitle the window."""
    return _CONTROLS.sub(lambda found: "" if found[0] == "\r" else f"\\x{ord(found[0]):02x}", text)


def _columns(event: Progress) -> list[str | progress.ProgressColumn]:
    amount = "{task.completed:,} of {task.total:,}" if event.phase == "prefill" else "{task.percentage:3.0f}%"
    return ["{task.description}", progress.BarColumn(30), amount, progress.TimeRemainingColumn(compact=True), "left"]


class Terminal:
    def __init__(self) -> None:
        self.console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._bar: progress.Progress | None = None
        self._phase = ""

    def say(self, text: str, style: str = "", label: str = "", end: str = "\n") -> None:
        self.end_progress()
        line = Text.assemble((label, style), printable(text)) if label else Text(printable(text), style)
        self.console.print(line, end=end, soft_wrap=True)

    def error(self, text: str) -> None:
        self.say(text, "bold red", "Error: ")

    def show_progress(self, event: Progress) -> None:
        if event.phase != self._phase:
            self.end_progress()
            if self.console.is_terminal:
                self._bar = progress.Progress(*_columns(event), console=self.console, transient=True)
                size = f" {format_bytes(event.total)}" if event.phase == "download" else ""
                self._bar.add_task(PHASES[event.phase] + size, completed=event.done, total=event.total)
                self._bar.start()
            elif event.phase == "download":
                self.say(f"Downloading {format_bytes(event.total)}")
            self._phase = event.phase
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=event.done, total=event.total)
        if self._bar and event.phase == "load":
            title = PHASES["load"] if event.done else "Preparing kernels (a first run compiles them)"
            self._bar.update(self._bar.task_ids[0], description=title)

    def end_progress(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar, self._phase = None, ""

    def load(self, **options: Any) -> "Model":
        model = load(on_progress=self.show_progress, confirm_download=self.confirm_download, **options)
        self.end_progress()
        return model

    def confirm_download(self, repository: str, nbytes: int) -> bool:
        """Only someone at a terminal can be asked; a script has said what it wants."""
        if not (sys.stdin and sys.stdin.isatty() and self.console.is_terminal):
            return True
        return self.confirm(f"{repository} is a download of {nbytes / 1e9:.1f} GB. Fetch it?")

    def confirm(self, question: str) -> bool:
        self.say(f"{question} [y/N] ", end="")
        return sys.stdin.readline().strip().lower() in ("y", "yes")


@contextmanager
def command(debug: bool) -> Iterator[Terminal]:
    """Runs a command's body, turning warnings and failures into a line each and an exit status."""
    terminal = Terminal()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: terminal.say(str(message), "yellow", "Warning: ")
            yield terminal
    except KeyboardInterrupt:
        terminal.say("\nInterrupted.")
        raise typer.Exit(130) from None
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        raise typer.Exit(1) from None
    except Exception as error:
        if debug:
            terminal.end_progress()
            terminal.console.print_exception()
        known = isinstance(error, GlimmerError)
        terminal.error(str(error) if known else f"{type(error).__name__}: {error}\nRun with --debug for a traceback.")
        raise typer.Exit(error.exit_status if isinstance(error, GlimmerError) else 1) from None
    finally:
        terminal.end_progress()
