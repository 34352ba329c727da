import pytest

from tests.support.serving import read_tokenizer


@pytest.fixture(scope="module")
def tokenizer(toy):
    return read_tokenizer(toy / "bf16")
