"""Which tokens a grammar allows next, from llguidance, which is in the server extra and so is imported late."""

from collections.abc import Generator
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glimmer_local.errors import InputError
from glimmer_local.prompt.tokenizer import Tokenizer

BUILDING_BYTES = 500  # for each entry of the vocabulary. Measured on Muse Glimmer's 202,048: 91 MiB.


def check_grammar(grammar: str, what: str) -> str:
    """Returns the grammar, or refuses it if any of it could not be enforced. `what` names its schema in the error."""
    failed, messages = _import_llguidance().LLMatcher.validate_grammar_with_warnings(grammar)
    if failed or messages:  # a warning means that some keyword would be ignored
        raise _unenforceable(what, messages[0])
    return grammar


class GrammarMasks:
    """One model's vocabulary in llguidance's form. It is built when a request first needs a grammar."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary_size = vocabulary
        self._ll_tokenizer: Any = None

    @property
    def bytes_to_build(self) -> int:
        return BUILDING_BYTES * self._vocabulary_size if self._ll_tokenizer is None else 0

    def masks(self, grammar: str) -> Generator[tuple[Tensor, bool], int, None]:
        """Yields a mask, [vocabulary], of the tokens that may come next, and whether the text may end here instead.

        Send it the token that was chosen to get the next mask.
        """
        if self._ll_tokenizer is None:
            self._ll_tokenizer = self._build()
        matcher = _import_llguidance().LLMatcher(self._ll_tokenizer, grammar, log_level=0)
        while True:
            packed = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            if matcher.is_error():
                raise _unenforceable("The schema", matcher.get_error())
            bits = np.unpackbits(packed, bitorder="little")
            allowed = torch.from_numpy(bits[: self._vocabulary_size]).bool()
            token = yield allowed, matcher.is_accepting()
            matcher.consume_token(token)

    def _build(self) -> Any:
        llguidance = _import_llguidance()
        vocabulary = _Vocabulary(self._tokenizer, self._vocabulary_size)
        ll_tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary))
        vocabulary.tokens.clear()  # llguidance has made its own copy
        return ll_tokenizer


class _Vocabulary:
    """What llguidance asks of a tokenizer. Given the tokenizer's file, it would parse all of that a second time."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = size  # one past the vocabulary, so that no model can choose it
        self.tokens = [tokenizer.bytes_of(token) for token in range(size)] + [b"<end>"]
        self.special_token_ids = [token for token in tokenizer.special_ids if token < size] + [self.eos_token_id]

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(self._tokenizer.as_text(text))


def _import_llguidance() -> ModuleType:
    try:
        return import_module("llguidance")
    except ImportError as error:
        raise InputError(
            'Enforcing a schema needs the server extra. From the clone: pip install ".[server]"'
        ) from error


def _unenforceable(what: str, message: str) -> InputError:
    first_line = message.strip().splitlines()[0]
    return InputError(f"{what} cannot be enforced: {first_line:.300}")
