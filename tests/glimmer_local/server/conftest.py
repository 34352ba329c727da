import pytest

from glimmer_local import load
from tests.support.serving import serve_model


@pytest.fixture(scope="module")
def model(toy):
    with load(toy / "nvfp4", prefill_chunk=64) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def server(model):
    with serve_model(model) as running:
        yield running
