"""Which tokens a grammar allows next, from llguidance. It is part of the server extra, and so imported late."""

from collections.abc import Generator
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glimmer_local.errors import InputError
from glimmer_local.prompt.tokenizer import Tokenizer

BUILDING_BYTES = 500  # for each entry of the vocabulary. Measured on Muse Glimmer's 202,048: 91 MiB.


def _llguidance() -> ModuleType:
    try:
        return import_module("llguidance")
    except ImportError as error:
        raise InputError(
            'Enforcing a schema needs the server extra. From the clone: pip install ".[server]"'
        ) from error


def checked_grammar(grammar: str, what: str) -> str:
    failed, messages = _llguidance().LLMatcher.validate_grammar_with_warnings(grammar)
    if failed or messages:  # a warning is of something that would not be enforced
        raise _refusal(what, messages[0])
    return grammar


def _refusal(what: str, message: str) -> InputError:
    return InputError(f"{what} cannot be enforced: {message.strip().splitlines()[0][:300]}")


class _Vocabulary:
    """What llguidance asks of a tokenizer. Given the tokenizer's file, it would parse all of that a second time."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, size  # an id of its own, which no model can choose
        self.tokens = [*map(tokenizer.bytes_of, range(size)), b"<end>"]
        self.special_token_ids = [*(number for number in tokenizer.special_ids if number < size), size]

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(self._tokenizer.as_text(text))


class GrammarMasks:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._size = tokenizer, vocabulary

    @property
    def bytes_to_build(self) -> int:
        return 0 if "_tokens" in vars(self) else BUILDING_BYTES * self._size

    @cached_property
    def _tokens(self) -> Any:
        library, vocabulary = _llguidance(), _Vocabulary(self._tokenizer, self._size)
        built = library.LLTokenizer(library.TokenizerWrapper(vocabulary))
        vocabulary.tokens.clear()  # it has its own copy
        return built

    def masks(self, grammar: str) -> Generator[tuple[Tensor, bool], int, None]:
        """Yields the tokens that may come next, and whether the text may end here instead. Send it the one chosen."""
        matcher = _llguidance().LLMatcher(self._tokens, grammar, log_level=0)
        while True:
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            if matcher.is_error():
                raise _refusal("The schema", matcher.get_error())
            matcher.consume_token((yield torch.from_numpy(bits[: self._size]).bool(), matcher.is_accepting()))
