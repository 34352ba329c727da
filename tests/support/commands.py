"""Ways into the product: the command in this process or in its own, and short messages for `Model.chat`."""

import json
import os
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from cli.app import app

ROOT = Path(__file__).parents[2]
GLIMMER = [sys.executable, "-m", "cli"]


def glimmer(*arguments, stdin=None):
    """Runs the command in this process."""
    return CliRunner().invoke(app, [str(argument) for argument in arguments], input=stdin)


def command_json(command, *arguments):
    """What a command prints with --json. It must succeed without a warning."""
    result = glimmer(command, "--json", *arguments)
    assert result.exit_code == 0, result.stderr
    assert "Warning" not in result.stderr  # A kernel that fell back to its reference would pass any comparison.
    return json.loads(result.stdout)


def chat_json(*arguments):
    """The greedy reply."""
    return command_json("chat", "--temperature", 0, *arguments)


def refusal(*arguments, status=2, stdin=None):
    """The message of a command that must fail cleanly."""
    result = glimmer(*arguments, stdin=stdin)
    assert result.exit_code == status, result.stderr
    assert result.stdout == ""
    assert result.stderr.startswith("Error: ")
    assert len(result.stderr.splitlines()) <= 2
    return result.stderr


def process(command, **environment):
    """Runs a program to its end. Importing torch takes seconds, so use `glimmer` where no process is needed."""
    return subprocess.run(
        [str(word) for word in command],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )


def script(module, *arguments, **environment):
    """Runs a module in a process of its own, for settings that a library reads only as it is imported."""
    result = process([sys.executable, "-m", module, *arguments], **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def ask(text, *images):
    """A conversation of one user message."""
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
