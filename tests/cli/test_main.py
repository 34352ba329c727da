"""Help, usage errors and signals, which are the same for every command."""

import sys

import pytest

from tests.support.commands import glimmer, process

# Sends itself Ctrl-C as a module is imported, and then starts the command as its installed script does.
INTERRUPTED_IMPORT = """
import signal, sys

signal.signal(signal.SIGINT, signal.default_int_handler)
module = sys.argv.pop(1)

def interrupt(event, arguments):
    if event == "import" and arguments[0] == module:
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(interrupt)
from cli.main import main
main()
"""


@pytest.mark.parametrize("command", ["", "chat", "serve", "plan", "profile", "quantize", "eval", "bench", "doctor"])
def test_help_shows_no_value_after_a_switch(command):
    shown = glimmer(*command.split(), "--help").stdout
    assert "--help" in shown
    assert "bool" not in shown.lower()


@pytest.mark.parametrize("flag", ["--reasoning", "--kv-cache", "--max-tokens", "--temperature"])
def test_a_bad_value_is_refused_without_a_validators_jargon(flag):
    result = glimmer("chat", "Hi", flag, "none")
    assert result.exit_code == 2
    assert flag in result.stderr
    assert "Value error" not in result.stderr
    assert "Input should" not in result.stderr


def test_reasoning_none_is_told_how_to_have_none():
    assert "--max-reasoning-tokens" in glimmer("chat", "Hi", "--reasoning", "none").stderr


@pytest.mark.parametrize("module", ["typer", "torch"])
def test_ctrl_c_while_starting_gives_no_traceback(small, module):
    result = process([sys.executable, "-c", INTERRUPTED_IMPORT, module, "chat", "Hi", "-m", small])
    assert "Traceback" not in result.stderr
    assert result.returncode == 130
