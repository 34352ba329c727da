"""Speculative decoding: each pass takes the last token and some drafts of those that follow it.

Every token is drawn from the target's own logits, with a draw that depends only on seed and position. A draft is
accepted when it is that token. So a drafter decides how many passes a reply takes, and never what it says.
"""

import time
from array import array
from collections.abc import Callable, Iterator

from torch import Tensor

from glimmer_local.engine.runner import Runner
from glimmer_local.engine.sequence import Sequence
from glimmer_local.model.drafting.drafter import DRAFT_DEPTHS

Propose = Callable[["array[int]"], list[int]]  # from all the tokens so far, those that may come next

NGRAM_LENGTHS = (6, 4, 3, 2)
MOST_DRAFTS = DRAFT_DEPTHS[-1]


def decode(sequence: Sequence, logits: Tensor, runner: Runner, propose: Propose | None) -> Iterator[tuple[int, Tensor]]:
    """Each next token and the logits that it came from, beginning with `logits`, for as long as they are asked for.

    The logits stay on the device, and are valid until the next token is asked for.
    The cache claims a drafted token only once the one after it is asked for, so stopping anywhere cuts it there.
    """
    sequence.tokens.append(next(sequence.sample(logits[None])))
    yield sequence.tokens[-1], logits
    sequence.draft_depth.restart()
    while sequence.tokens_left > 0:
        drafts = _draft(sequence, propose) if propose else []
        yield from _verify(sequence, drafts[: sequence.tokens_left - 1], runner)


def propose_ngram(tokens: "array[int]") -> list[int]:
    """What followed the last time that the text ended as it does now. It is searched as bytes, which is quick."""
    text = tokens.tobytes()
    token_bytes = tokens.itemsize
    for length in NGRAM_LENGTHS:
        ending = text[-length * token_bytes :]
        offset = text.rfind(ending, 0, len(text) - token_bytes)
        while offset > 0 and offset % token_bytes:  # a match that begins inside a token is none
            offset = text.rfind(ending, 0, offset + len(ending) - 1)
        if offset >= 0:
            start = offset // token_bytes + length
            following = tokens[start : start + MOST_DRAFTS].tolist()
            return (following * MOST_DRAFTS)[:MOST_DRAFTS]  # if they run into the present, the text is in a loop
    return []


def _draft(sequence: Sequence, propose: Propose) -> list[int]:
    """A parked drafter is still run now and then, to see whether it has begun to be right."""
    depth = sequence.draft_depth.choose()
    if not depth and not sequence.draft_depth.probe_is_due():
        return []
    started = time.perf_counter()
    drafts = propose(sequence.tokens)
    sequence.draft_depth.record_drafts(drafts, time.perf_counter() - started)
    return drafts[:depth]


def _verify(sequence: Sequence, drafts: list[int], runner: Runner) -> Iterator[tuple[int, Tensor]]:
    """One pass. It gives the accepted drafts, and then one token more."""
    started = time.perf_counter()
    rows = runner.step([sequence.tokens[-1], *drafts], len(sequence.tokens) - 1)
    sequence.passes += 1
    sequence.drafts_proposed += len(drafts)
    for row, token in enumerate(sequence.sample(rows)):
        if row == 0:  # only now has the host waited for a GPU
            sequence.draft_depth.record_pass(len(drafts), time.perf_counter() - started)
        sequence.extend(token)
        accepted = row < len(drafts) and token == drafts[row]
        if accepted:
            sequence.drafts_accepted += 1
        yield token, rows[row]
        if not accepted:
            return
