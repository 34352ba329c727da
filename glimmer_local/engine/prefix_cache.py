"""Remembers which tokens the cache holds, so that a request can skip the start that it shares with them.

Records and full layers keep every position, but the rings forget. So copies of the rings are kept on the host, taken at
message boundaries, and a request that branches further back than the rings reach resumes from one of those.
A request that shares little with them puts them on the shelf first.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from glimmer_local.engine.prefix_store import PrefixStore, StoredPrefix
from glimmer_local.model.cache import SLACK, Cache
from glimmer_local.model.layers import chunks

NEAR_TOKENS = 16  # too few to be worth a pass of their own
SHELVED_TOKENS, ALWAYS_SHELVED = 64, 2048  # lost tokens: the fewest worth it, and enough whatever is shared


@dataclass(eq=False)
class Checkpoint:
    rings: Tensor
    position: int = 0  # it is right for this many of the tokens; 0 if it is free
    reach: int = 0  # how far the rings had been written


class PrefixCache:
    """Its claims are narrowed before the cache is written and widened after, so an interrupt leaves them true."""

    def __init__(self, cache: Cache, copies: Sequence[Tensor], synchronize: Callable[[], None]) -> None:
        """`copies` are host memory of the rings' size, one for each checkpoint.

        Where that is pinned, a GPU copies in its own time, in order with its kernels. So the host must `synchronize`
        before it touches one itself.
        """
        self._cache = cache
        self._synchronize = synchronize
        self._reach = 0
        self._system_end = 0  # the first boundary of the latest prompt
        self._tokens: list[int] = []  # that every layer has taken in
        self._checkpoints = list(map(Checkpoint, copies))
        self._shelf = PrefixStore()

    def __len__(self) -> int:
        return len(self._tokens)

    def resume(self, tokens: Sequence[int]) -> int:
        """Make the cache ready to continue these tokens, and return how many it holds. One is left, for its logits."""
        self._change_conversation(tokens)
        shared = _shared(self._tokens, tokens)
        for checkpoint in self._checkpoints:
            position = min(checkpoint.position, shared)
            checkpoint.position = position if self._cache.can_resume(position, checkpoint.reach) else 0
        if self._cache.can_resume(shared, self._reach):
            del self._tokens[shared:]
        elif (best := max(self._checkpoints, key=lambda checkpoint: checkpoint.position)).position:
            del self._tokens[best.position :]
            self._reach = 2**62  # until the copy is whole
            self._cache.rings.copy_(best.rings, non_blocking=True)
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

    def forget(self) -> None:
        self._tokens.clear()

    def will_write(self, stop: int) -> None:
        self._reach = max(self._reach, stop)

    def wrote(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens

    def _change_conversation(self, tokens: Sequence[int]) -> None:
        """Shelve what these tokens would mostly overwrite, and bring back a conversation that serves them better."""

        def served(held: list[int], states: list[tuple[int, int]]) -> int:
            shared = _shared(held, tokens)
            ends = ((min(position, shared), reach) for position, reach in states)
            return max((end for end, reach in ends if self._cache.can_resume(end, reach)), default=0)

        states = [(len(self), self._reach), *((kept.position, kept.reach) for kept in self._checkpoints)]
        here, shared = served(self._tokens, states), _shared(self._tokens, tokens)
        best = max(self._shelf.entries, key=lambda entry: served(entry.tokens, entry.states), default=None)
        if best and served(best.tokens, best.states) >= here + SHELVED_TOKENS:
            self._shelf.entries.remove(best)
        else:
            best = None
        if len(self) - shared >= max(SHELVED_TOKENS, 0 if best else min(shared, ALWAYS_SHELVED)):
            self._shelve()
        if best:
            self._take_down(best)

    def _shelve(self) -> None:
        """With the checkpoints that its next request is likeliest to need: the newest, and the system prompt's."""
        ordered = sorted((kept for kept in self._checkpoints if kept.position), key=lambda kept: kept.position)
        kept = list(dict.fromkeys([*ordered[-1:], *self._of_system_prompt(ordered)]))
        states = [(len(self), self._reach), *((one.position, one.reach) for one in kept)]
        tensors = [*self._cache.history(len(self)), self._cache.rings, *(one.rings for one in kept)]
        self._synchronize()
        self._shelf.put(self._tokens.copy(), states, tensors)

    def _take_down(self, entry: StoredPrefix) -> None:
        self._tokens = []
        for checkpoint in self._checkpoints:
            checkpoint.position = 0
        (length, reach), *states = entry.states
        kept = self._checkpoints[: len(states)]
        self._synchronize()
        try:
            entry.read([*self._cache.history(length), self._cache.rings, *(one.rings for one in kept)])
        except OSError:
            return  # the prompt is read from its start
        for checkpoint, state in zip(kept, states, strict=True):
            checkpoint.position, checkpoint.reach = state
        self._reach, self._tokens = reach, entry.tokens

    def _of_system_prompt(self, ordered: list[Checkpoint]) -> list[Checkpoint]:
        return [kept for kept in ordered if 0 < kept.position <= self._system_end + SLACK][-1:]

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
        checkpoint.rings.copy_(self._cache.rings, non_blocking=True)
        checkpoint.reach, checkpoint.position = self._reach, position
        return checkpoint

    def _least_useful(self) -> Checkpoint:
        """The one that saves the fewest tokens over the one before, but for the newest and the system prompt's."""
        ordered = sorted(self._checkpoints, key=lambda checkpoint: checkpoint.position)
        system = self._of_system_prompt(ordered)
        if ordered[-1] not in system and len(self._tokens) - ordered[-1].position <= NEAR_TOKENS:
            return ordered[-1]  # as after a retry: the new one does all that it did
        gaps = pairwise([0, *(kept.position for kept in ordered)])
        spare = [(b - a, kept) for (a, b), kept in zip(gaps, ordered[:-1], strict=False) if kept not in system]
        return min(spare, key=lambda pair: pair[0])[1]


def _shared(held: Sequence[int], tokens: Sequence[int]) -> int:
    """Never the last of `tokens`."""
    pairs = zip(held, tokens[:-1], strict=False)
    return next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(held), len(tokens) - 1))
