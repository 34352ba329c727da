"""The real command, in a pseudo-terminal."""

import io
import json
import shutil
import sys

import pytest

from glimmer_local.prompt.conversation import Conversation
from tests.support.commands import ROOT, chat_json, refusal
from tests.support.terminal import exit_status, in_terminal, say, screen

VERSION_1 = ROOT / "tests" / "cli" / "conversation-v1.json"  # as first released: never rewrite it


def questions(path):
    return [[part.get("text", "image") for part in turn.question] for turn in Conversation.open(path).turns]


def test_history_paths_pastes_commands_saving_and_resuming(toy, tmp_path):
    flags, saved = ("-m", toy / "nvfp4", "--temperature", 0, "--max-tokens", 60), tmp_path / "my chat.json"
    image = shutil.copyfile(toy / "red-blue.png", tmp_path / "red blue.png")
    with in_terminal("chat", *flags) as child:
        say(child, "My name is Cleo.", "Nice to meet you.", "of 131,072 tokens", "tok/s", "peak")
        say(child, "What is my name?", "Your name is Cleo.")
        say(child, "/undo", "has 1 turn.")
        say(child, f"/save {saved}", "Saved 1 turn")
        say(child, "/clear", "Cleared")
        say(
            child,
            str(image).replace(" ", "\\ ") + " What is in this image?",
            "Attached red blue.png",
            "Left is red and right is blue.",
        )
        say(child, "/retry", "Left is red and right is blue.")
        say(child, "\x1b[200~one\rtwo\r/three\x1b[201~", "tok/s")
        say(child, "four\\\rfive\x1b\rsix", "tok/s")
        say(child, "/hlep", "Did you mean /help?")
        say(child, "/help", "/reasoning", "Tab completes")
        say(child, "/image nowhere.png", "Cannot read the image")
        say(child, "/memory", "Planned", "budget")
        say(child, "/system Be brief.", "System prompt: Be brief.")
        say(child, "/reasoning low", "Reasoning: low")
        say(child, f"/save '{saved}'", "Replace it?")
        child.sendline("n")
        say(child, f"/save {tmp_path / 'second.json'}", "Saved 3 turns")
        say(child, f"/load {saved}", "Continuing after 1 turn")
        say(child, "/undo", "has 3 turns")
        say(child, "/exit")
        assert exit_status(child) == 0
    assert questions(tmp_path / "second.json") == [
        ["image", "What is in this image?"],
        ["one\ntwo\n/three"],
        ["four\nfive\nsix"],
    ]
    assert Conversation.open(tmp_path / "second.json").reasoning == "low"
    with in_terminal("chat", *flags, "--resume", saved, NO_COLOR=1) as child:
        child.logfile_read = shown = io.StringIO()
        say(child, "What is my name?", "Your name is Cleo.")
        child.expect_exact("\x1b[?2004h")
        child.send("/reas\t")
        child.expect_exact("oning")
        child.send("\x15\x04")
        assert exit_status(child) == 0
    assert {cell.fg for line in screen(shown.getvalue()).buffer.values() for cell in line.values()} == {"default"}


def test_ctrl_c_in_prefill_and_in_decode_keeps_the_conversation(toy, tmp_path):
    (tmp_path / "long.txt").write_text("All work and no play. " * 6000)
    slowed = "import cli.main, time; from glimmer_local.engine.runner import Runner as R; s = R.step; "
    slowed += "R.step = lambda *a: time.sleep(0.03) or s(*a); cli.main.main()"
    with in_terminal("chat", "-m", toy / "nvfp4", "--temperature", 0, command=[sys.executable, "-c", slowed]) as child:
        say(child, "My name is Dev.", "Nice to meet you.")
        say(child, f"/file {tmp_path / 'long.txt'}", "Attached long.txt")
        say(child, "Sum it up.")
        child.expect(r"Reading the prompt.* [1-9],\d\d\d of")
        child.sendintr()
        child.expect_exact("Stopped.")
        say(child, "What is my name?", " was")
        child.sendintr()
        child.expect_exact("Stopped.")
        say(child, "/retry", "Your name is Dev.")
        child.expect_exact("\x1b[?2004h")
        child.sendeof()
        assert exit_status(child) == 0


def test_a_full_context_offers_a_way_on(toy):
    with in_terminal("chat", "-m", toy / "nvfp4", "--temperature", 0, "--context", 100) as child:
        say(child, "Count to 10.", "cut off at the end of the context", "all but full")
        say(child, "My name is Ben.", "the context holds 100", "/trim")
        say(child, "/trim", "Forgot the oldest 1")
        say(child, "/retry", "Nice to meet you.")


SCRIPTED = """
import sys, cli.main
from glimmer_local.engine.generate import Engine
from glimmer_local import Content, Reasoning
text, reply = open(sys.argv.pop()).read(), Engine._reply
def scripted(*arguments):
    yield Reasoning(text[:40])
    yield from (Content(text[at : at + 3]) for at in range(0, len(text), 3))
    return (yield from reply(*arguments))
Engine._reply = scripted
cli.main.main()
"""


def test_output_is_markdown_but_never_escapes_or_markup(toy, tmp_path):
    hostile = "\x1b]0;owned\x07\x1b[2J[bold red]x[/] <b>tag</b> &#27;[1m :smile: [a](http://b.c/&#27;)"
    code = "```python\ndef f():\n\n    return '\x1b[31m'\n```"
    (tmp_path / "reply").write_text(
        f"{hostile}\n\nSome **strong** words\non two lines.\n\n{code}\n\n- one\n- two\n\nEnd"
    )
    with in_terminal(
        "chat",
        "Hello",
        "-m",
        toy / "bf16",
        "--max-tokens",
        1,
        tmp_path / "reply",
        command=[sys.executable, "-c", SCRIPTED],
    ) as child:
        shown = screen(child.read())
    lines = [line.rstrip() for line in shown.display]
    assert shown.title == ""
    assert r"\x1b]0;owned\x07\x1b[2J[bold red]x[/] <b>tag</b> &#27;[1m :smile: a" in "".join(lines)
    first = lines.index("Some strong words")
    assert lines[first:][:11] == [
        "Some strong words",
        "on two lines.",
        "",
        "def f():",
        "",
        r"    return '\x1b[31m'",
        "",
        " • one",
        " • two",
        "",
        "End",
    ]
    assert (shown.buffer[first][5].bold, shown.buffer[first + 3][0].fg != "default") == (True, True)
    assert lines.count("Some strong words") == 1


def test_a_version_1_file_opens_whole(toy):
    conversation = Conversation.open(VERSION_1)
    assert (conversation.system, conversation.reasoning) == ("Be brief. 猫", "low")
    (turn,) = conversation.turns
    assert (turn.question[0]["image"].name, turn.question[0]["image"].width) == ("halves.png", 112)
    assert (turn.reasoning, turn.content) == ("Two halves.", "Left is green and right is yellow.")
    assert (
        chat_json("Hello", "-m", toy / "bf16", "--resume", VERSION_1, "--max-tokens", 1)["usage"]["image_tokens"] == 8
    )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"version": 2}, "newer glimmer"),
        ({"format": "x"}, '"format"'),
        ({"messages": [{"role": "user"}]}, "take turns"),
    ],
)
def test_a_file_that_cannot_be_resumed_is_named(small, tmp_path, change, named):
    (tmp_path / "a.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | change))
    assert named in refusal("chat", "Hi", "-m", small, "--resume", tmp_path / "a.json")
