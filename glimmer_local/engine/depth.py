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


class Depth:
    def __init__(self, fixed: int | None) -> None:
        self._fixed = fixed
        self._proposals = deque([_Proposal(deque(), matched=5)], maxlen=16)  # hopeful, to begin with
        self._pass_s: dict[int, float] = {}  # by depth
        self._draft_s = self._since_draft_s = 0.0

    @property
    def parked(self) -> bool:
        return len(self._pass_s) > 1 and self.choose() == 0

    def restart(self) -> None:
        """For a new reply, which may be of another kind."""
        for proposal in self._proposals:
            proposal.rest.clear()
        self._since_draft_s = float("inf")

    def choose(self) -> int:
        if self._fixed is not None:
            return self._fixed
        return max(DEPTHS, key=self._rate) if 0 in self._pass_s else 0

    def probe_is_due(self) -> bool:
        return self._draft_s <= PROBE_SHARE * self._since_draft_s

    def drafted(self, tokens: list[int], seconds: float) -> None:
        if tokens:
            self._proposals.append(_Proposal(deque(tokens)))
        self._draft_s, self._since_draft_s = _smoothed(self._draft_s, seconds), 0.0

    def passed(self, checked: int, seconds: float) -> None:
        depth = min(depth for depth in DEPTHS if depth >= checked)
        if any(proposal.matched for proposal in self._proposals):
            self._pass_s = {other: cost * (1 if other == depth else DOUBT) for other, cost in self._pass_s.items()}
        self._pass_s[depth] = _smoothed(self._pass_s.get(depth, 0.0), seconds)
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
        seconds = max(cost for other, cost in self._pass_s.items() if other <= depth) + self._draft_s * (depth > 0)
        return tokens / max(seconds, 1e-9)


def _smoothed(mean: float, seconds: float) -> float:
    """Noise only ever adds time, so a quicker run is believed sooner than a slower one."""
    return mean + (seconds - mean) * (0.5 if seconds < mean else 0.2) if mean else seconds
