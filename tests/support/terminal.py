"""The real command in a pseudo-terminal."""

import os
import signal
from contextlib import contextmanager

import pytest

from tests.support.commands import GLIMMER, ROOT


@contextmanager
def in_terminal(*arguments, **environment):
    pexpect = pytest.importorskip("pexpect")
    environment = os.environ | {"TERM": "xterm"} | {name: str(value) for name, value in environment.items()}
    words = [*GLIMMER[1:], *map(str, arguments)]
    # A suite started in the background inherits an ignored SIGINT, and would pass that on.
    options = dict(encoding="utf-8", timeout=120, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    with pexpect.spawn(GLIMMER[0], words, env=environment, cwd=ROOT, **options) as child:
        yield child


def exit_status(child):
    child.read()
    child.wait()
    return child.exitstatus
