"""Compiles grammars with llguidance, within limits. It needs no model, so a schema can be checked before a load."""

import re
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import llguidance

from glimmer_local.errors import InputError

# llguidance's own limits, on what the size of a schema does not tell: how many states its patterns and counts need.
PARSER_LIMITS: dict[str, Any] = {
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
            matcher = new_matcher(ll_tokenizer, grammar)
            if matcher.is_error():
                raise unenforceable(what, matcher.get_error())
            if warnings := matcher.get_grammar_warnings():  # a warning means that some keyword would be ignored
                raise unenforceable(what, warnings[0])
            del matcher  # or two would be alive at once

    on_large_stack(check)


class _ByteVocabulary:
    bos_token_id = None
    eos_token_id = 256

    def __init__(self) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [b"<end>"]
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text: str) -> list[int]:
        return list(text.encode())


def new_matcher(ll_tokenizer: Any, grammar: str) -> Any:
    limits = llguidance.LLParserLimits(**PARSER_LIMITS, verbose_errors=False)
    return llguidance.LLMatcher(ll_tokenizer, grammar, log_level=0, limits=limits)


def on_large_stack(work: Callable[[], Result]) -> Result:
    with ThreadPoolExecutor(1) as thread:
        with _STACK_SIZE_LOCK:
            usual_bytes = threading.stack_size(STACK_BYTES)
            try:
                future = thread.submit(work)
            finally:
                threading.stack_size(usual_bytes)
        return future.result()


def unenforceable(what: str, message: str) -> InputError:
    first_line = message.strip().splitlines()[0]
    if OVER_A_LIMIT.search(first_line):
        return InputError(
            f"{what} cannot be enforced: it is over one of llguidance's limits ({first_line:.200}). "
            "Simplify its patterns, lengths, multipleOf or choices."
        )
    return InputError(f"{what} cannot be enforced: {first_line:.300}")
