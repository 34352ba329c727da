"""Remembers which tokens the cache holds, so that a request can skip the start that it shares with them.

Records and full layers keep every position, but the rings forget. So copies of the rings are kept on the host, taken at
message boundaries, and a request that branches further back than the rings reach resumes from one of those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from glimmer_local.model.cache import SLACK, Cache
from glimmer_local.model.layers import chunks

NEAR_TOKENS = 16  # too few to be worth a pass of their own


@dataclass(eq=False)
class Checkpoint:
    rings: Tensor
    position: int = 0  # it is right for this many of the tokens; 0 if it is free
    reach: int = 0  # how far the rings had been written


class Prefix:
    """Its claims are narrowed before the cache is written and widened after, so an interrupt leaves them true."""

    def __init__(self, cache: Cache, checkpoints: int) -> None:
        self._cache, self._reach = cache, 0
        self._system_end = 0  # the first boundary of the latest prompt
        self._tokens: list[int] = []  # that every layer has taken in
        self._checkpoints = [Checkpoint(torch.zeros_like(cache.rings, device="cpu")) for _ in range(checkpoints)]

    def resume(self, tokens: Sequence[int]) -> int:
        """Make the cache ready to continue these tokens, and return how many it holds. One is left, for its logits."""
        pairs = zip(self._tokens, tokens[:-1], strict=False)
        shared = next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(self._tokens), len(tokens) - 1))
        for checkpoint in self._checkpoints:
            position = min(checkpoint.position, shared)
            checkpoint.position = position if self._cache.can_resume(position, checkpoint.reach) else 0
        if self._cache.can_resume(shared, self._reach):
            del self._tokens[shared:]
        elif (best := max(self._checkpoints, key=lambda checkpoint: checkpoint.position)).position:
            del self._tokens[best.position :]
            self._reach = 2**62  # until the copy is whole
            self._cache.rings.copy_(best.rings)
            self._reach = best.reach
        else:
            self._tokens.clear()
        if not self._tokens:
            self._reach = 0
        return len(self._tokens)

    def segments(self, tokens: Sequence[int], boundaries: Sequence[int], rows: int) -> Iterator[slice]:
        """The tokens that the cache lacks, in runs of up to `rows`. Take each in fully before asking for the next."""
        start, self._system_end = len(self._tokens), boundaries[0] if boundaries else 0
        stops = self._stops(start, boundaries, len(tokens))
        if stops[0] - start > SLACK:
            self._save()  # a segment that is cancelled leaves its first layers too far on
        for first, stop in pairwise([start, *stops]):
            passing = None
            for segment in chunks(first, stop, rows):
                self.will_write(segment.stop)
                yield segment
                self.wrote(tokens[segment])
                passing = self._save(over=passing)

    def will_write(self, stop: int) -> None:
        self._reach = max(self._reach, stop)

    def wrote(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens

    def _stops(self, start: int, boundaries: Sequence[int], end: int) -> list[int]:
        """The first boundary, which ends a system prompt, and the latest. A checkpoint serves SLACK tokens back."""
        stops = [end]
        for boundary in reversed(boundaries if self._checkpoints else ()):
            if start + NEAR_TOKENS < boundary < stops[-1] - SLACK:
                stops.append(boundary)
        return sorted({stops[-1], *stops[: max(1, len(self._checkpoints) - 2)]})

    def _save(self, over: Checkpoint | None = None) -> Checkpoint | None:
        position = len(self._tokens)
        if not position or not self._checkpoints or any(kept.position == position for kept in self._checkpoints):
            return over
        checkpoint = over or self._least_useful()
        checkpoint.position = 0
        checkpoint.rings.copy_(self._cache.rings)
        checkpoint.reach, checkpoint.position = self._reach, position
        return checkpoint

    def _least_useful(self) -> Checkpoint:
        """The one that saves the fewest tokens over the one before, but for the newest and the system prompt's."""
        ordered = sorted(self._checkpoints, key=lambda checkpoint: checkpoint.position)
        system = [kept for kept in ordered if 0 < kept.position <= self._system_end + SLACK][-1:]
        if ordered[-1] not in system and len(self._tokens) - ordered[-1].position <= NEAR_TOKENS:
            return ordered[-1]  # as after a retry: the new one does all that it did
        gaps = pairwise([0, *(kept.position for kept in ordered)])
        spare = [(b - a, kept) for (a, b), kept in zip(gaps, ordered[:-1], strict=False) if kept not in system]
        return min(spare, key=lambda pair: pair[0])[1]
