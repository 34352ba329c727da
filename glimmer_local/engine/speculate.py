"""Decoding, with drafts checked several to a pass.

Every token is drawn from the target's own logits, with a draw that depends only on seed and position. A draft is
accepted when it is that token. So a drafter decides how many passes a reply takes, and never what it says.
"""

import time
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from glimmer_local.engine.runner import Runner
from glimmer_local.sampling.constraints import Rule
from glimmer_local.sampling.draft_depth import DEPTHS, DraftDepth
from glimmer_local.sampling.sample import Sampler

Propose = Callable[["array[int]"], list[int]]  # from all the tokens so far, those that may come next
NGRAMS = (6, 4, 3, 2)


def look_up(tokens: "array[int]") -> list[int]:
    """What followed the last time that the text ended as it does now."""
    data, size = tokens.tobytes(), tokens.itemsize
    for length in NGRAMS:
        ending, stop = data[-length * size :], len(data) - size
        while (at := data.rfind(ending, 0, stop)) >= 0:
            if at % size == 0:
                following = tokens[at // size + length :][: DEPTHS[-1]].tolist()
                return (following * DEPTHS[-1])[: DEPTHS[-1]]  # one that runs into the present is a loop
            stop = at + len(ending) - 1
    return []


@dataclass
class DraftCounts:
    proposed: int = 0
    accepted: int = 0
    passes: int = 0


@dataclass(frozen=True)
class Decoding:
    runner: Runner
    propose: Propose | None
    depth: DraftDepth

    def tokens(
        self, prompt: list[int], logits: Tensor, sampler: Sampler, end: int, tally: DraftCounts, steer: Rule | None
    ) -> Iterator[tuple[int, Tensor]]:
        """Each next token and the logits that it came from, for as long as they are asked for, up to position `end`.

        The logits stay on the device, and are valid until the next token is asked for.
        The cache claims a drafted token only once the one after it is asked for, so stopping anywhere cuts it there.
        """
        tokens = array("i", [*prompt, next(_chosen(logits[None], sampler, len(prompt), steer))])
        yield tokens[-1], logits
        self.depth.restart()
        while len(tokens) < end:
            drafts = self._drafts(tokens)[: end - len(tokens) - 1]
            block = [tokens[-1], *drafts]
            started = time.perf_counter()
            rows = self.runner.step(block, len(tokens) - 1)
            chosen = _chosen(rows, sampler, len(tokens), steer)
            tally.proposed += len(drafts)
            tally.passes += 1
            for number, token in enumerate(chosen):
                if number == 0:  # the first token has waited for the pass
                    self.depth.passed(len(drafts), time.perf_counter() - started)
                self.runner.prefix.wrote([block[number]])
                self.depth.generated(token)
                tokens.append(token)
                accepted = number < len(drafts) and token == drafts[number]
                tally.accepted += accepted
                yield token, rows[number]
                if not accepted:
                    break
            del rows, chosen

    def _drafts(self, tokens: "array[int]") -> list[int]:
        if not self.propose or not ((depth := self.depth.choose()) or self.depth.probe_is_due()):
            return []
        started, drafts = time.perf_counter(), self.propose(tokens)
        self.depth.drafted(drafts, time.perf_counter() - started)
        return drafts[:depth]


def _chosen(rows: Tensor, sampler: Sampler, position: int, steer: Rule | None) -> Iterator[int]:
    """The drafts have no say, which is what keeps the distribution.

    A rule depends on the token before, so with one, each row waits until the caller has seen that token.
    """
    if steer is None:
        return sampler.choose_each(rows, position)
    return (sampler.choose(steer(logits), position + number) for number, logits in enumerate(rows))
