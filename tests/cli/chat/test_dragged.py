import pytest

from cli.chat.dragged import extract_files, unquote_path
from glimmer_local import InputError


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    for name in ("a.png", "a b~c.png", "it's.JPG", "clip.mp4", "a.pdf", "main.py", "my notes", "C:\\a b\\c.png"):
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
def test_a_path_in_any_quoting_is_found_alone_before_or_after_a_question(tmp_path, written, path):
    written = written.format(tmp_path)
    files = [("image", path.format(tmp_path))]
    assert extract_files(f"{written} ") == (files, "")
    assert extract_files(f"{written} What's this?") == (files, "What's this?")
    assert extract_files(f"What's this? {written}") == (files, "What's this?")


def test_the_name_of_a_file_in_the_middle_of_a_sentence_stays_in_the_text():
    assert extract_files("Is a.png in clip.mp4?") == (
        [("image", "a.png"), ("video", "clip.mp4")],
        "Is a.png in clip.mp4?",
    )


@pytest.mark.parametrize(
    "line",
    ["Rename logo.png", "See https://x.org/a.png", "`/no/a.png`", "x = 1\nopen( a.png )\n/no/b.png", "it's 'fine"],
)
def test_text_that_names_no_file_is_left_alone(line):
    assert extract_files(line) == ([], line)


@pytest.mark.parametrize("line", ["/no/a.png describe", "look at '~/no such.png'", "file:///no/a.png"])
def test_a_missing_file_is_an_error(line):
    with pytest.raises(InputError, match="There is no file"):
        extract_files(line)


@pytest.mark.parametrize("path", [r".\chat.json", r"~\chats\new.json", r"\\server\share\chat.json"])
def test_on_windows_the_name_of_a_new_file_keeps_its_backslashes(monkeypatch, path):
    monkeypatch.setattr("cli.chat.dragged.BACKSLASH_ESCAPES", False)
    assert unquote_path(path) == path
    assert unquote_path(f'"{path}"') == path


@pytest.mark.parametrize(
    ("written", "path"),
    [("a.pdf", "a.pdf"), ("./main.py", "./main.py"), ("~/my notes", "~/my notes"), (r"{}/my\ notes", "{}/my notes")],
)
def test_a_pdf_or_a_text_file_with_its_folder_is_found(tmp_path, written, path):
    assert extract_files(f"{written.format(tmp_path)} Why?") == ([("file", path.format(tmp_path))], "Why?")


@pytest.mark.parametrize("line", ["Fix main.py", "What is in ~/ and /no/notes.txt?", "1 / 2"])
def test_a_text_files_bare_name_or_a_folder_is_only_text(line):
    assert extract_files(line) == ([], line)
