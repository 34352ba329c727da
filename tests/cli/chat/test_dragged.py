import pytest

from cli.chat.dragged import dragged, typed_path
from glimmer_local import InputError


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    for name in ("a.png", "a b~c.png", "it's.JPG", "clip.mp4", "C:\\a b\\c.png"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize(
    ("written", "path"),
    [
        ("a.png", "a.png"),
        (r"a\ b\~c.png", "a b~c.png"),
        ("'a b~c.png'", "a b~c.png"),
        ('"{}/a b~c.png"', "{}/a b~c.png"),
        ("{}/a b~c.png", "{}/a b~c.png"),
        ("~/a.png", "~/a.png"),
        ("file://{}/a%20b~c.png", "{}/a b~c.png"),
        (r"'it'\''s.JPG'", "it's.JPG"),
        (r"it\'s.JPG", "it's.JPG"),
        ("& 'it''s.JPG'", "it's.JPG"),
        (r'"C:\a b\c.png"', r"C:\a b\c.png"),
    ],
)
def test_each_quoting_before_after_and_alone(tmp_path, written, path):
    written, found = written.format(tmp_path), [("image", path.format(tmp_path))]
    assert dragged(f"{written} ") == (found, "")
    assert dragged(f"{written} What's this?") == (found, "What's this?")
    assert dragged(f"What's this? {written}") == (found, "What's this?")


def test_a_sentence_keeps_the_names():
    assert dragged("Is a.png in clip.mp4?") == ([("image", "a.png"), ("video", "clip.mp4")], "Is a.png in clip.mp4?")


@pytest.mark.parametrize(
    "line",
    ["Rename logo.png", "See https://x.org/a.png", "`/no/a.png`", "x = 1\nopen( a.png )\n/no/b.png", "it's 'fine"],
)
def test_other_text_is_left_alone(line):
    assert dragged(line) == ([], line)


@pytest.mark.parametrize("line", ["/no/a.png describe", "look at '~/no such.png'", "file:///no/a.png"])
def test_a_missing_file_is_an_error(line):
    with pytest.raises(InputError, match="There is no file"):
        dragged(line)


@pytest.mark.parametrize("path", [r".\chat.json", r"~\chats\new.json", r"\\server\share\chat.json"])
def test_on_windows_the_name_of_a_new_file_keeps_its_backslashes(monkeypatch, path):
    monkeypatch.setattr("cli.chat.dragged.BACKSLASH_ESCAPES", False)
    assert typed_path(path) == typed_path(f'"{path}"') == path
