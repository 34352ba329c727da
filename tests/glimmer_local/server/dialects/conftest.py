import threading

import pytest

from glimmer_local import load
from tests.support.serving import PATIENCE_S, script, turn


@pytest.fixture(scope="module")
def model(toy):
    with load(toy / "nvfp4", image_max_tokens=16, context=4096) as loaded:
        yield loaded


@pytest.fixture
def last_prompt(server, model):
    """The text that the model was given for the latest reply."""
    return lambda: b"".join(map(model.token_bytes, server.replies[-1].prompt_token_ids)).decode()


@pytest.fixture
def resume(model, monkeypatch):
    """The model is silent until this is called, and then answers "Done."."""
    monkeypatch.setattr("glimmer_local.server.exchange.KEEP_ALIVE_S", 0.02)
    resumed = threading.Event()
    script(monkeypatch, model, turn(("user", "Done.")), before_each_token=lambda: resumed.wait(PATIENCE_S))
    yield resumed.set
    resumed.set()


@pytest.fixture
def failing_model(model, monkeypatch):
    def fail():
        raise OSError("The disk failed.")

    script(monkeypatch, model, "", before_each_token=fail)
