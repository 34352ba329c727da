"""Which folder is the cache, seen by where a model that streams from disk saves the blocks that it quantized."""

import codecs

import platformdirs
import pytest
from platformdirs.macos import MacOS
from platformdirs.unix import Unix

from glimmer_local import load
from tests.support.commands import chat_json, refusal
from tests.support.placement import force_streaming


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("USERPROFILE", str(home))
    monkeypatch.delenv("GLIMMER_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    # By default the platform is macOS, whose usual place for caches is not ~/.cache.
    monkeypatch.setattr(platformdirs, "PlatformDirs", MacOS)
    return home


@pytest.fixture
def cache_used(small_bf16, home, monkeypatch):
    """Loads a model, and returns the folder that it saved a block in."""

    def load_and_look():
        force_streaming(monkeypatch, blocks=[0])
        load(small_bf16, quantize="nvfp4", text_only=True, device="cpu").close()
        (folder,) = {bank.parent for bank in home.rglob("*.bank")}
        return folder

    return load_and_look


@pytest.mark.parametrize(("platform", "usual"), [(Unix, ".cache/glimmer"), (MacOS, "Library/Caches/glimmer")])
def test_a_new_cache_goes_in_the_platforms_usual_place(home, cache_used, monkeypatch, platform, usual):
    monkeypatch.setattr(platformdirs, "PlatformDirs", platform)
    assert cache_used() == home / usual


def test_an_existing_cache_in_dot_cache_is_found_on_any_platform(home, cache_used):
    (home / ".cache" / "glimmer").mkdir(parents=True)
    assert cache_used() == home / ".cache" / "glimmer"


def test_an_existing_cache_in_xdg_cache_home_wins_over_dot_cache(home, cache_used, monkeypatch):
    (home / ".cache" / "glimmer").mkdir(parents=True)
    (home / "xdg" / "glimmer").mkdir(parents=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "xdg"))
    assert cache_used() == home / "xdg" / "glimmer"


def test_glimmer_cache_wins_over_an_existing_cache(home, cache_used, monkeypatch):
    (home / ".cache" / "glimmer").mkdir(parents=True)
    monkeypatch.setenv("GLIMMER_CACHE", str(home / "chosen"))
    assert cache_used() == home / "chosen"


@pytest.mark.parametrize(
    "data",
    [codecs.BOM_UTF8 + "né\r\ntwo\r\n".encode(), "né\r\ntwo\r\n".encode("utf-16"), "né\rtwo\r".encode()],
    ids=["utf-8 with a mark", "utf-16", "carriage returns"],
)
def test_a_text_file_gives_the_same_prompt_however_it_was_saved(small, tmp_path, data):
    def prompt(contents):
        (tmp_path / "notes.txt").write_bytes(contents)
        return chat_json("?", "-m", small, "--file", tmp_path / "notes.txt", "--max-tokens", 1)["prompt_token_ids"]

    assert prompt(data) == prompt("né\ntwo\n".encode())


@pytest.mark.parametrize("data", ["né".encode("latin-1"), b"a\0b"], ids=["latin-1", "binary"])
def test_a_file_that_is_not_unicode_text_is_named(small, tmp_path, data):
    (tmp_path / "notes.txt").write_bytes(data)
    assert "notes.txt is not UTF-8" in refusal("chat", "?", "-m", small, "--file", tmp_path / "notes.txt")
