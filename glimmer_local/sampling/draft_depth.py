"""How many drafted tokens to check in a pass: whichever count has lately given the most tokens a second.

Each proposal is scored in full against what is then generated, however much of it was checked. So acceptance is known
at every depth at once, and a parked drafter can be probed for the price of a draft alone.
"""

from collections import deque
from dataclasses import dataclass

DEPTHS = (0, 3, 7, 15)  # passes of 1, 4, 8 and 16 rows, which fill the kernels' tiles
FADE = 0.8  # of a proposal's weight, with each one after it
PROBE_SHARE = 0.03  # of the time, while parked
DOUBT = 0.999  # a cost that is not being measured falls by this each pass, until it is worth measuring again


@dataclass
class _Proposal:
    rest: deque[int]  # what is yet to be compared; emptied by a miss
    matched: int = 0


class _Cost:
    """The quickest of the last few runs, since a stall only ever adds time. One run alone is not believed."""

    def __init__(self) -> None:
        self._runs: deque[float] = deque(maxlen=6)
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self._runs.append(seconds)
        self.seconds = min(self._runs) if len(self._runs) > 1 else 0.0


class DraftDepth:
    def __init__(self, fixed: int | None) -> None:
        self._fixed = fixed
        self._proposals = deque([_Proposal(deque(), matched=5)], maxlen=16)  # hopeful, to begin with
        self._passes = {depth: _Cost() for depth in DEPTHS}
        self._draft, self._since_draft_s = _Cost(), 0.0

    @property
    def parked(self) -> bool:
        return self._draft.seconds > 0 and self.choose() == 0

    def restart(self) -> None:
        """For a new reply, which may be of another kind."""
        for proposal in self._proposals:
            proposal.rest.clear()
        self._since_draft_s = float("inf")

    def choose(self) -> int:
        if self._fixed is not None:
            return self._fixed
        return max(DEPTHS, key=self._rate) if self._passes[0].seconds else 0

    def probe_is_due(self) -> bool:
        return self._draft.seconds <= PROBE_SHARE * self._since_draft_s

    def drafted(self, tokens: list[int], seconds: float) -> None:
        if tokens:
            self._proposals.append(_Proposal(deque(tokens)))
        self._draft.add(seconds)
        self._since_draft_s = 0.0

    def passed(self, checked: int, seconds: float) -> None:
        depth = min(depth for depth in DEPTHS if depth >= checked)
        self._passes[depth].add(seconds)
        if any(proposal.matched for proposal in self._proposals):
            for other in self._passes.keys() - {depth}:
                self._passes[other].seconds *= DOUBT
        self._since_draft_s += seconds

    def generated(self, token: int) -> None:
        for proposal in self._proposals:
            if proposal.rest and proposal.rest.popleft() == token:
                proposal.matched += 1
            else:
                proposal.rest.clear()

    def _rate(self, depth: int) -> float:
        """A pass costs at least what a shallower one does, which is all that is known of one not yet tried."""
        weights = [FADE**age for age in range(len(self._proposals))][::-1]
        runs = (min(proposal.matched, depth) for proposal in self._proposals)
        tokens = 1 + sum(weight * run for weight, run in zip(weights, runs, strict=True)) / sum(weights)
        seconds = max(cost.seconds for other, cost in self._passes.items() if other <= depth)
        seconds += self._draft.seconds if depth else 0
        return tokens / max(seconds, 1e-9)
