"""Which tokens a grammar allows next, from llguidance, which is in the server extra and so is imported late."""

import re
import threading
import time
from array import array
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from glimmer_local.errors import InputError
from glimmer_local.prompt.tokenizer import Tokenizer

BUILDING_BYTES = 500  # for each entry of the vocabulary. Measured on Muse Glimmer's 202,048: up to 91 MiB.

# llguidance's own limits, on what the size of a schema does not tell: how many states its patterns and counts need.
PARSER_LIMITS = {
    "initial_lexer_fuel": 1_000_000,
    "step_lexer_fuel": 200_000,
    "max_lexer_states": 25_000,  # Measured: 0.7 KB each in an answer, and about 2 KB in a call.
    "max_items_in_row": 8000,
    "max_grammar_size": 25_000,  # It numbers symbols in 16 bits, and panics if it runs out.
}
OVER_A_LIMIT = re.compile(r"fuel|too many|too big|too large|max is", re.IGNORECASE)
MAX_CHECKING_S = 10  # of a processor's time, for all of one request's grammars
# Compiling recurses as deep as a schema's references go, and a thread's stack may be as small as 128 KiB.
STACK_BYTES = 16 * 2**20
_STACK_SIZE_LOCK = threading.Lock()  # The size of new threads' stacks is a setting of the whole process.

Result = TypeVar("Result")


def check_grammars(grammars: Mapping[str, str]) -> None:
    """Refuses a grammar if any of it could not be enforced. Each one's key names its schema in the error."""
    llguidance = _import_llguidance()

    def check() -> None:
        # Some faults show only in a matcher. One over single bytes finds them without the model's vocabulary.
        ll_tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_ByteVocabulary()), slices=[])
        deadline = time.thread_time() + MAX_CHECKING_S
        for what, grammar in grammars.items():
            if time.thread_time() > deadline:
                raise InputError(
                    f"The tools' schemas cannot be enforced: checking them is over the limit of {MAX_CHECKING_S} s. "
                    "Make fewer tools strict, or name one in tool_choice."
                )
            matcher = _new_matcher(ll_tokenizer, grammar)
            if matcher.is_error():
                raise _unenforceable(what, matcher.get_error())
            if warnings := matcher.get_grammar_warnings():  # a warning means that some keyword would be ignored
                raise _unenforceable(what, warnings[0])
            del matcher  # or two would be alive at once

    _on_large_stack(check)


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
        tokens = array("i")
        matcher = self._matcher_after(grammar, tokens)
        while True:
            packed = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            if matcher.is_error() and tokens:
                # A matcher keeps the states of every token that it ever weighed, so in a string with a maxLength it
                # soon runs out. A new one needs only the states of the tokens that were chosen.
                del matcher
                matcher = self._matcher_after(grammar, tokens)
                packed = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            if matcher.is_error():
                raise _unenforceable("The schema", matcher.get_error())
            bits = np.unpackbits(packed, bitorder="little")
            allowed = torch.from_numpy(bits[: self._vocabulary_size]).bool()
            token = yield allowed, matcher.is_accepting()
            tokens.append(token)
            matcher.consume_token(token)

    def _matcher_after(self, grammar: str, tokens: Sequence[int]) -> Any:
        matcher = _on_large_stack(lambda: _new_matcher(self._ll_tokenizer, grammar))
        matcher.consume_tokens(list(tokens))
        return matcher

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


class _ByteVocabulary:
    bos_token_id = None
    eos_token_id = 256

    def __init__(self) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [b"<end>"]
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text: str) -> list[int]:
        return list(text.encode())


def _new_matcher(ll_tokenizer: Any, grammar: str) -> Any:
    llguidance = _import_llguidance()
    limits = llguidance.LLParserLimits(**PARSER_LIMITS, verbose_errors=False)
    return llguidance.LLMatcher(ll_tokenizer, grammar, log_level=0, limits=limits)


def _on_large_stack(work: Callable[[], Result]) -> Result:
    with ThreadPoolExecutor(1) as thread:
        with _STACK_SIZE_LOCK:
            usual_bytes = threading.stack_size(STACK_BYTES)
            try:
                future = thread.submit(work)
            finally:
                threading.stack_size(usual_bytes)
        return future.result()


def _import_llguidance() -> ModuleType:
    try:
        return import_module("llguidance")
    except ImportError as error:
        raise InputError(
            'Enforcing a schema needs the server extra. From the clone: pip install ".[server]"'
        ) from error


def _unenforceable(what: str, message: str) -> InputError:
    first_line = message.strip().splitlines()[0]
    if OVER_A_LIMIT.search(first_line):
        return InputError(
            f"{what} cannot be enforced: it is over one of llguidance's limits ({first_line:.200}). "
            "Simplify its patterns, lengths, multipleOf or choices."
        )
    return InputError(f"{what} cannot be enforced: {first_line:.300}")
