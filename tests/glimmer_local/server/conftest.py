import pytest

from glimmer_local import load
from tests.support.serving import CHAT, serve_model, tokenizer_of


@pytest.fixture(scope="module")
def model(toy):
    with load(toy / "nvfp4", prefill_chunk=64) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def server(model):
    with serve_model(model) as running:
        yield running


@pytest.fixture
def prompt_for(server, model):
    """The text that the model is given for a request. A control token such as `<|eot|>` is shown as `[eot]`."""
    special_ids = tokenizer_of(model).special_ids

    def show(token):
        data = model.token_bytes(token)
        if token in special_ids:
            return data.replace(b"<|", b"[").replace(b"|>", b"]")
        return data

    def prompt_for(messages, path=CHAT, **options):
        server.call(path, {"messages": messages, "max_tokens": 1} | options)
        return b"".join(map(show, server.replies[-1].prompt_token_ids)).decode()

    return prompt_for
