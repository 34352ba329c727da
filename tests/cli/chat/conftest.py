"""A conversation in this process, with a script in the place of the line editor."""

import sys

import pytest

from tests.support.commands import glimmer

SEPARATOR = "\0"


class ScriptedEditor:
    """Stands in for the line editor. It marks the output before each line, and ends as Ctrl-D does."""

    def __init__(self, lines):
        self._lines = list(lines)

    def prompt(self):
        print(SEPARATOR, end="", file=sys.stderr, flush=True)
        if not self._lines:
            raise EOFError
        return self._lines.pop(0)


@pytest.fixture
def converse(toy, monkeypatch):
    """Runs `glimmer chat` on a script. Each step is a line to type, followed by texts that must then be printed."""

    def run(*script, flags=(), stdin=None):
        editor = ScriptedEditor(line for line, *_ in script)
        monkeypatch.setattr("cli.chat.session.make_editor", lambda *_, **__: editor)
        monkeypatch.setattr("cli.commands.chat._read_question", lambda *_, **__: None)  # as at a terminal
        result = glimmer("chat", "-m", toy / "nvfp4", "--temperature", 0, "--max-tokens", 60, *flags, stdin=stdin)
        assert result.exit_code == 0, result.stderr
        _, *outputs = result.output.split(SEPARATOR)
        for (line, *expected), output in zip(script, outputs[: len(script)], strict=True):
            for text in expected:
                assert text in output, f"after {line!r}"
        return outputs

    return run
