"""The real command in a pseudo-terminal."""

import os
import signal
from contextlib import contextmanager

import pytest

from tests.support.commands import GLIMMER, ROOT


@contextmanager
def in_terminal(*arguments, command=GLIMMER, **environment):
    pexpect = pytest.importorskip("pexpect")
    environment = os.environ | {"TERM": "xterm"} | {name: str(value) for name, value in environment.items()}
    words = [*command[1:], *map(str, arguments)]
    # A suite started in the background inherits an ignored SIGINT, and would pass that on.
    options = dict(encoding="utf-8", timeout=120, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    with pexpect.spawn(command[0], words, env=environment, cwd=ROOT, **options) as child:
        yield child


def say(child, line, *expected):
    """Types a line once the editor is listening, which it shows by asking for bracketed pastes."""
    child.expect_exact("\x1b[?2004h")
    child.send(line + "\r")
    child.expect_exact("\x1b[?2004l")
    for text in expected:
        child.expect_exact(text)


def screen(output, lines=60):
    """What a terminal of 80 columns shows after this output."""
    import pyte

    shown = pyte.Screen(80, lines)
    pyte.Stream(shown).feed(output)
    return shown


def exit_status(child):
    child.read()
    child.wait()
    return child.exitstatus
