"""Speculative decoding: each pass takes the last token and a tree of drafts of what follows it.

Every token is drawn from the target's own logits, with a draw that depends only on seed and position. The walk goes on
to a draft when it is that token. So a drafter decides how many passes a reply takes, and never what it says.
"""

import time
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from glimmer_local.engine.runner import Runner
from glimmer_local.engine.sequence import Sequence
from glimmer_local.model.drafting.candidates import Candidates
from glimmer_local.model.step import HEAD_ROWS
from glimmer_local.model.tree import Path, Tree
from glimmer_local.options import MAX_DRAFT_DEPTH
from glimmer_local.sampling.calibration import Calibration
from glimmer_local.sampling.draft_size import DraftSize
from glimmer_local.sampling.draft_tree import propose

NGRAM_LENGTHS = (6, 4, 3, 2)

Drawn = Iterator[tuple[int, Tensor]]  # tokens, each with the logits that it came from


@dataclass(frozen=True)
class Speculator:
    """Where drafts come from, and what all requests so far have shown of them."""

    draft: Callable[["array[int]"], Candidates] | None  # Both of these take all the tokens so far.
    look_up: Callable[["array[int]"], list[int]]
    depth: int
    size: DraftSize
    calibration: Calibration = field(default_factory=Calibration)

    def drafts(self, sequence: Sequence) -> dict[Path, float]:
        """A parked drafter is still run now and then, to see whether it has begun to be right."""
        size = self.size.choose()
        depth = min(self.depth, sequence.tokens_left - 1)
        if not depth or not (size or self.size.probe_is_due()):
            return {}
        started = time.perf_counter()
        candidates = self.draft(sequence.tokens) if self.draft else None
        lookup = self.look_up(sequence.tokens)
        proposal = propose(candidates, lookup, self.calibration, depth, self.size.most)
        self.calibration.watch(candidates, lookup)
        self.size.record_proposal(proposal, time.perf_counter() - started)
        return proposal.first(size)

    def restart(self) -> None:
        self.size.restart()
        self.calibration.restart()

    def record_token(self, token: int) -> None:
        self.size.record_token(token)
        self.calibration.record_token(token)


def decode(sequence: Sequence, logits: Tensor, runner: Runner, speculator: Speculator | None) -> Drawn:
    """Each next token and its logits, beginning with `logits`, until the sequence is stopped or is at its limit.

    The logits stay on the device, and are valid until the next token is asked for.
    """
    sequence.tokens.append(sequence.chooser(logits[None], [0])(0))
    yield sequence.tokens[-1], logits
    if speculator:
        speculator.restart()
    while sequence.tokens_left > 0:
        drafts = speculator.drafts(sequence) if speculator else {}
        started = time.perf_counter()
        drawn = _walk(sequence, Tree(sequence.tokens[-1], drafts), runner) if drafts else _step(sequence, runner)
        sequence.passes += 1
        for number, (token, logits) in enumerate(drawn):
            if speculator:
                if number == 0:  # Only now has the host waited for a GPU.
                    speculator.size.record_pass(len(drafts), time.perf_counter() - started)
                speculator.record_token(token)
            yield token, logits
            del logits  # or it would keep all of its piece's rows through the next pass


def _step(sequence: Sequence, runner: Runner) -> Drawn:
    logits = runner.step([sequence.tokens[-1]], len(sequence.tokens) - 1)
    token = sequence.chooser(logits, [0])(0)
    sequence.cache.wrote(sequence.tokens[-1:])
    sequence.tokens.append(token)
    yield token, logits[0]


def _walk(sequence: Sequence, tree: Tree, runner: Runner) -> Drawn:
    """One pass over a tree. It gives the drafts that are accepted, and then one token more.

    The head is applied a piece at a time, to the row that the walk has reached and to its likeliest descendants.
    Only at the end does the cache take the path, so a reply that is cancelled leaves nothing of this pass behind.
    """
    checked = runner.check(tree, len(sequence.tokens) - 1)
    sequence.drafts_proposed += len(tree) - 1
    path: list[int] = []
    piece: list[int] = []
    row: int | None = 0
    while row is not None and sequence.tokens_left > 0:
        if row not in piece:
            piece = tree.likeliest(row, HEAD_ROWS)
            logits = checked.logits(piece)
            choose = sequence.chooser(logits, [tree.depths[other] - tree.depths[row] for other in piece])
        number = piece.index(row)
        token = choose(number)
        path.append(row)
        sequence.tokens.append(token)
        row = tree.child(row, token)
        if row is not None:
            sequence.drafts_accepted += 1
        yield token, logits[number]
    runner.keep(checked, path)
    sequence.cache.wrote([tree.tokens[row] for row in path])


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
            following = tokens[start : start + MAX_DRAFT_DEPTH].tolist()
            # If they run into the present, the text is in a loop.
            return (following * MAX_DRAFT_DEPTH)[:MAX_DRAFT_DEPTH]
    return []
