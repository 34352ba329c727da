"""The most recent conversation: kept after each turn, and taken up again by --continue."""

import stat
import sys

import pytest

from cli.chat.last import MIN_APPENDED_BYTES, Keeper, open_last
from cli.render.terminal import Terminal
from glimmer_local import Conversation, InputError, Reply, attachment
from glimmer_local.files import cache_folder
from tests.support.commands import glimmer, refusal
from tests.support.documents import pdf_bytes

REPLY = Reply("Yes.", "", "stop", [], [], [], usage=None, timings=None, draft=None)


@pytest.fixture
def kept():
    return cache_folder() / "last-conversation.json"


@pytest.fixture
def ask(toy):
    return lambda *arguments: glimmer("chat", "-m", toy / "nvfp4", "--temperature", 0, "--max-tokens", 60, *arguments)


@pytest.fixture
def large(toy, tmp_path):
    """A conversation that is large enough to be appended to, and the keeper that has written it."""
    image = tmp_path / "large.png"
    image.write_bytes((toy / "red-blue.png").read_bytes().ljust(MIN_APPENDED_BYTES, b"\0"))
    conversation = Conversation().answered((attachment("image", str(image)),), REPLY)
    keeper = Keeper(Terminal(), Conversation())
    keeper.keep(conversation)
    return conversation, keeper


def with_turn(conversation, text):
    return conversation.answered(({"type": "text", "text": text},), REPLY)


def test_single_answers_and_conversations_continue_each_other(ask, converse, kept):
    ask("My name is Cleo.")
    assert ask("-c", "What is my name?").stdout == "Your name is Cleo.\n"
    converse(("/undo", "has 1 turn."), flags=["--continue"])
    assert len(Conversation.open(kept).turns) == 1
    if sys.platform != "win32":
        assert stat.S_IMODE(kept.stat().st_mode) == 0o600


def test_a_conversation_replaces_the_last_only_once_it_has_a_turn_and_clear_forgets_it(converse, kept):
    converse(("Hello",))
    converse(("/system Be brief.",), ("/clear",))
    assert Conversation.open(kept).turns[0].content == "Hello! How can I help?"
    converse(("/clear",), flags=["--continue"])
    assert "no conversation to continue" in refusal("chat", "Hi", "--continue")


def test_no_history_keeps_nothing(ask, kept):
    assert ask("Hello", "--no-history").exit_code == 0
    assert not kept.exists()


def test_a_failure_to_keep_is_one_warning_and_costs_no_turn(converse, kept):
    kept.mkdir(parents=True)
    first, second, _ = converse(("My name is Cleo.",), ("What is my name?", "Your name is Cleo."))
    assert "Warning: The conversation was not kept" in first
    assert "Warning" not in second


def test_the_habit_of_dash_c_for_the_context_is_refused():
    result = glimmer("chat", "-c", 4096)
    assert result.exit_code == 2
    assert "--context" in result.stderr


def test_a_server_is_asked_for_vision_only_if_there_are_pictures(large, monkeypatch):
    def refuse(*_, needs_vision):
        raise InputError(f"needs_vision={needs_vision}")

    monkeypatch.setattr("cli.commands.chat.open_model", refuse)
    assert "needs_vision=True" in refusal("chat", "Why?", "--continue")
    assert "needs_vision=False" in refusal("chat", "Why?")


def test_a_large_conversation_grows_in_place_into_what_save_would_write(large, kept, tmp_path):
    conversation, keeper = large
    inode = kept.stat().st_ino
    for text in ("Why?", "Très bien."):
        conversation = with_turn(conversation, text)
        keeper.keep(conversation)
        assert kept.stat().st_ino == inode
    conversation.save(tmp_path / "whole.json")
    assert kept.read_bytes() == (tmp_path / "whole.json").read_bytes()


def test_a_first_pdf_raises_the_version_of_a_large_conversation(large, kept, tmp_path):
    conversation, keeper = large
    (tmp_path / "a.pdf").write_bytes(pdf_bytes(["red"]))
    keeper.keep(conversation.answered((attachment("file", str(tmp_path / "a.pdf")),), REPLY))
    assert b'"version": 2' in kept.read_bytes()[:100]


def test_a_turn_that_cannot_be_added_leaves_the_earlier_ones(large, kept, monkeypatch, capsys):
    conversation, keeper = large
    before = kept.read_bytes()
    monkeypatch.setattr("glimmer_local.prompt.saved.file.MAX_FILE_BYTES", len(before) + 100)
    keeper.keep(with_turn(conversation, "x" * 200))
    assert "was not kept" in capsys.readouterr().err
    assert kept.read_bytes() == before


def test_a_turn_is_not_added_to_the_file_of_another_conversation(large):
    conversation, keeper = large
    Keeper(Terminal(), Conversation()).keep(with_turn(conversation, "From another terminal."))
    keeper.keep(with_turn(conversation, "Why?"))
    assert [turn.question[0].get("text") for turn in open_last().turns] == [None, "Why?"]
