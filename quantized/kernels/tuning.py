"""Chooses among a launch shape's candidates by timing them on the card at hand, until time runs out."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

import torch

from quantized.kernels.choices import Choice
from quantized.kernels.gpu.mma.driver import Card
from quantized.kernels.products import Candidate, LaunchShape
from quantized.kernels.trial import Trial, copies_for

SECONDS = 15.0  # in all, compiling included
# A trial cannot be interrupted, so none begins unless this much time is left, or as much as the longest has taken.
# It allows for a first compilation by Triton.
TRIAL_SECONDS = 4.0
LEAST_GAIN = 0.02  # by which a later candidate must beat an earlier one, so that noise does not decide


@dataclass
class _Contest:
    candidates: list[Candidate]  # the default first. Those that prove wrong are removed.
    seconds: dict[str, float] = field(default_factory=dict)  # by name
    void: bool = False  # the default could not even run, which a repaired installation may change

    def choice(self) -> Choice:
        timed = [Choice(name, seconds) for name, seconds in self.seconds.items()]
        if not timed:
            return Choice(self.candidates[0].name)
        bar = min(self.seconds.values()) * (1 + LEAST_GAIN)
        return next(one for one in timed if self.seconds[one.kernel] <= bar)


class Tuner:
    """Its time runs from when it is made. It holds at most `room_bytes` of the card's memory, and none afterwards."""

    def __init__(self, card: Card, room_bytes: int) -> None:
        self._card = card
        self._room_bytes = room_bytes
        self._deadline = monotonic() + SECONDS
        self._longest_trial = TRIAL_SECONDS

    def choose(self, candidates: Mapping[LaunchShape, Sequence[Candidate]]) -> dict[LaunchShape, Choice]:
        """The most important shapes come first. One that is not reached gets its default.

        The default's kin are tried for every shape before the others, which are slower to compile and seldom win.
        """
        contests = {shape: _Contest(list(kernels)) for shape, kernels in candidates.items()}
        for kin in (True, False):
            for shape, kernels in candidates.items():
                entrants = [one for one in kernels if one.origin and (one.origin == kernels[0].origin) == kin]
                with suppress(torch.OutOfMemoryError):  # another program may be using the card
                    self._hold(contests[shape], shape, entrants)
        return {shape: contest.choice() for shape, contest in contests.items() if not contest.void}

    def _hold(self, contest: _Contest, shape: LaunchShape, entrants: list[Candidate]) -> None:
        copies = copies_for(shape, self._card, self._room_bytes)
        trial = None
        for kernel in entrants:
            started = monotonic()
            if contest.void or not copies or started + self._longest_trial > self._deadline:
                return
            trial = trial or Trial(shape, copies, self._card.device)
            try:
                if not trial.is_right(kernel):
                    contest.candidates.remove(kernel)
                elif seconds := trial.seconds(kernel):
                    contest.seconds[kernel.name] = seconds
            except torch.OutOfMemoryError:
                raise
            except Exception:  # compilers and drivers raise all kinds. The check at load reports a default's failure.
                contest.void = kernel is contest.candidates[0] and not contest.seconds
            finally:
                self._longest_trial = max(self._longest_trial, monotonic() - started)
