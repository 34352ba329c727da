"""Files that are opened after the load, against the least budget and the kernel's count."""

import base64
import json
import sys

import pytest
from PIL import Image

from benchmarks.process import GLIMMER, measured
from tests.support.commands import command_json
from tests.support.serving import kernel_bytes
from tests.support.terminal import in_terminal, say
from tests.support.videos import steady, write_video

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's counts")]

NO_ROOM = "more than the budget has left"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """All but the first and the last are within the limits on files, and take hundreds of megabytes to open."""
    folder = tmp_path_factory.mktemp("files")
    (folder / "a.txt").write_text("Hello")
    Image.new("RGB", (9500, 9500), "teal").save(folder / "b.png", compress_level=1)
    write_video(folder / "c.mp4", steady(3), size=(7680, 4320))
    Image.new("RGB", (56, 56), "teal").save(folder / "d.png")
    return folder


@pytest.fixture(scope="module")
def least(small):
    """The least budget, and the flags that give it."""
    flags = ["-m", small, "--device", "cpu", "--image-max-tokens", 64, "--context", 512]
    nbytes = command_json("plan", *flags)["minimum_budget_bytes"]
    return nbytes, [*flags, "--vram-budget", f"{nbytes}B", "--max-tokens", 3]


def test_a_batch_gives_a_row_to_each_file_that_has_no_room_to_be_opened(files, least, tmp_path):
    budget_bytes, flags = least
    out = tmp_path / "out.jsonl"
    _, peak = measured([*GLIMMER, "batch", files, "--prompt", "Hi", "--out", out, *flags])
    assert peak <= budget_bytes
    errors = [json.loads(line)["error"] or "" for line in out.read_text().splitlines()]
    assert [NO_ROOM in error for error in errors] == [False, True, True, False]


def test_a_conversation_goes_on_without_a_file_that_has_no_room_to_be_opened(files, least, tmp_path):
    budget_bytes, flags = least
    image = {"name": "d.png", "base64": base64.b64encode((files / "d.png").read_bytes()).decode()}
    question = [{"type": "video", "video": str(files / "c.mp4")}, {"type": "image", "image": image}]
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": "A", "reasoning_content": ""}]
    saved = tmp_path / "saved.json"
    saved.write_text(
        json.dumps({"format": "glimmer-conversation", "version": 1, "reasoning": None, "messages": messages})
    )
    for number in range(8):  # The emoji makes every character take four bytes.
        (tmp_path / f"{number}.txt").write_bytes("😀\r".encode() + (b"x" * 98 + b"\r\n") * 159_000)

    with in_terminal("chat", *flags, NO_COLOR=1, COLUMNS=1000) as child:
        say(child, f"/image {files / 'b.png'}", NO_ROOM)
        say(child, f"/video {files / 'c.mp4'}", NO_ROOM)
        say(child, f"/file {tmp_path / '*.txt'}", NO_ROOM)
        say(child, f"/load {saved}", "The model will not see", "c.mp4", "Continuing after 1 turn")
        say(child, "Hi", "of 512 tokens")
        assert kernel_bytes(child.pid, "VmHWM") <= budget_bytes
