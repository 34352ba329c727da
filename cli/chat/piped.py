"""Text on standard input."""

import os
import select
import stat
import sys
import threading
from contextlib import suppress

from cli.render.terminal import Terminal
from glimmer_local.files import read_text


def piped_text(terminal: Terminal, has_prompt: bool) -> str:
    """An editor or a service may leave us a socket that it never writes to or closes."""
    with suppress(OSError, ValueError):
        if (
            has_prompt
            and stat.S_ISSOCK(os.fstat(sys.stdin.fileno()).st_mode)
            and not select.select([sys.stdin], [], [], 0.5)[0]
        ):
            return ""
    reminder = threading.Timer(
        5, terminal.say, [f"Waiting for the piped input to end. If there is none, add <{os.devnull}", "dim"]
    )
    reminder.start()
    try:
        return read_text(sys.stdin.buffer, "The piped input", "For an image, use --image FILE.").rstrip("\n")
    finally:
        reminder.cancel()
        reminder.join()
