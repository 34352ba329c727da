"""What `glimmer serve` refuses before it loads a model."""

import socket

import pytest

from tests.support.commands import refusal

SERVE = ["serve", "-m", "/nowhere"]  # if it came to a load, the error would be about this path


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--host", "0.0.0.0"], "--api-key"),
        (["--api-key", ""], "--api-key"),
        (["--allow-origin", "*"], "one site"),
    ],
)
def test_an_unsafe_option_is_refused_before_loading(flags, remedy):
    assert remedy in refusal(*SERVE, "--port", 0, *flags)


def test_a_busy_port_is_refused_before_loading():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        _, port = taken.getsockname()
        assert "Change --port" in refusal(*SERVE, "--port", port)


def test_without_the_server_extra_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr("glimmer_local.server.find_spec", lambda module: None)
    assert 'pip install ".[server]"' in refusal(*SERVE, "--port", 0)
