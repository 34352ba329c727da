import csv
import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from glimmer_local import Finished
from tests.support.commands import glimmer


class ScriptedModel:
    """Answers a text file with its own text, so that a test chooses each reply and loads nothing."""

    context = 1000
    peak_bytes = 2**20
    budget_bytes = 2**30

    def __init__(self):
        self.loads = 0
        self.asked = []
        self.faults = {}  # What to raise or call, by a file's name. None stands for the question with no file.

    def reserve(self, nbytes, work, remedy):
        pass

    def stream(self, messages, **request):
        *files, _ = messages[-1]["content"]
        name, _, text = files[0]["text"].partition(":\n") if files else (None, "", "")
        self.asked.append(name)
        fault = self.faults.get(name)
        if isinstance(fault, BaseException):
            raise fault
        if fault:
            fault()
        text = text.removesuffix("\n\n")
        finish_reason = "length" if text.endswith("...") else "stop"
        usage = SimpleNamespace(prompt_tokens=1, completion_tokens=1)
        yield Finished(
            SimpleNamespace(content=text.removesuffix("..."), reasoning="", finish_reason=finish_reason, usage=usage)
        )


@pytest.fixture
def model(monkeypatch, tmp_path):
    """The model of every batch, which runs in an empty folder."""
    scripted = ScriptedModel()

    @contextmanager
    def open_model(*_):
        scripted.loads += 1
        scripted.asked = []
        yield scripted

    monkeypatch.setattr("cli.commands.batch.open_model", open_model)
    monkeypatch.chdir(tmp_path)
    return scripted


@pytest.fixture
def batch(model):
    """A function that writes files into the folder `in`, and runs a batch on it."""

    def run(out, files=None, *flags, inputs=("in",), schema=None, status=0):
        for name, text in (files or {}).items():
            path = Path("in", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
        if schema is not None:
            Path("schema.json").write_text(json.dumps(schema))
            flags = (*flags, "--schema", "schema.json")
        result = glimmer("batch", "--prompt", "Why?", "--out", out, *flags, "--", *inputs)
        assert result.exit_code == status, result.stderr
        assert result.stdout == ""
        return result.stderr

    return run


@pytest.fixture
def rows():
    """A function that reads an output as another program would."""

    def read(name, delimiter=","):
        with Path(name).open(encoding="utf-8-sig", newline="") as file:
            if name.endswith(".csv"):
                return list(csv.DictReader(file, delimiter=delimiter, strict=True))
            return [json.loads(line) for line in file.read().splitlines()]

    return read
