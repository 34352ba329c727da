"""How many drafted tokens to check in a pass: whichever count has lately given the most tokens a second.

Each proposal is scored in full against what is then generated, however much of it was checked. So acceptance is known
at every depth at once, and a parked drafter can be probed for the price of a draft alone.
"""

import math
from collections import deque
from dataclasses import dataclass

from glimmer_local.model.drafting.drafter import DRAFT_DEPTHS

KEPT_PROPOSALS = 16
KEPT_TIMINGS = 6
FIRST_GUESS = 5  # of how many drafts will match. It is hopeful, so that drafting is tried.
PROPOSAL_DECAY = 0.8  # of a proposal's weight, with each proposal after it
COST_DECAY = 0.999  # a cost that is not being measured falls by this each pass, until it is worth measuring again
PROBE_SHARE = 0.03  # of the time, while the drafter is parked
LEAST_SECONDS = 1e-9


@dataclass
class _Proposal:
    unchecked: deque[int]  # the drafts that are yet to be compared. A miss empties it.
    matched: int = 0


class _Cost:
    """The quickest of the last few runs, since a stall only ever adds time. One run alone is not believed."""

    def __init__(self) -> None:
        self._timings: deque[float] = deque(maxlen=KEPT_TIMINGS)
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self._timings.append(seconds)
        self.seconds = min(self._timings) if len(self._timings) > 1 else 0.0


class DraftDepth:
    def __init__(self, fixed: int | None) -> None:
        self._fixed = fixed
        self._proposals = deque([_Proposal(deque(), matched=FIRST_GUESS)], maxlen=KEPT_PROPOSALS)
        self._pass_costs = {depth: _Cost() for depth in DRAFT_DEPTHS}
        self._draft_cost = _Cost()
        self._seconds_since_draft = 0.0

    @property
    def parked(self) -> bool:
        """Whether drafting has been tried, and does not pay for now."""
        return self._draft_cost.seconds > 0 and self.choose() == 0

    def restart(self) -> None:
        """A new reply may be of another kind, so a probe is due at once."""
        for proposal in self._proposals:
            proposal.unchecked.clear()
        self._seconds_since_draft = math.inf

    def choose(self) -> int:
        if self._fixed is not None:
            return self._fixed
        if not self._pass_costs[0].seconds:  # a pass with no drafts is timed first, for comparison
            return 0
        return max(DRAFT_DEPTHS, key=self._tokens_a_second)

    def probe_is_due(self) -> bool:
        return self._draft_cost.seconds <= PROBE_SHARE * self._seconds_since_draft

    def record_drafts(self, drafts: list[int], seconds: float) -> None:
        if drafts:
            self._proposals.append(_Proposal(deque(drafts)))
        self._draft_cost.add(seconds)
        self._seconds_since_draft = 0.0

    def record_pass(self, draft_count: int, seconds: float) -> None:
        depth = min(depth for depth in DRAFT_DEPTHS if depth >= draft_count)
        self._pass_costs[depth].add(seconds)
        if any(proposal.matched for proposal in self._proposals):
            for other in self._pass_costs.keys() - {depth}:
                self._pass_costs[other].seconds *= COST_DECAY
        self._seconds_since_draft += seconds

    def record_token(self, token: int) -> None:
        for proposal in self._proposals:
            if proposal.unchecked and proposal.unchecked.popleft() == token:
                proposal.matched += 1
            else:
                proposal.unchecked.clear()

    def _tokens_a_second(self, depth: int) -> float:
        weights = [PROPOSAL_DECAY**age for age in reversed(range(len(self._proposals)))]
        accepted = [min(proposal.matched, depth) for proposal in self._proposals]
        tokens = 1 + sum(weight * count for weight, count in zip(weights, accepted, strict=True)) / sum(weights)
        # A pass costs at least what a shallower one does, which is all that is known of one not yet tried.
        seconds = max(cost.seconds for other, cost in self._pass_costs.items() if other <= depth)
        if depth:
            seconds += self._draft_cost.seconds
        return tokens / max(seconds, LEAST_SECONDS)
