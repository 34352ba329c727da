"""The state of one request while it is decoded."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from glimmer_local.engine.prefix_cache import PrefixCache
from glimmer_local.sampling.constraints import ConstrainedDecoder
from glimmer_local.sampling.draft_size import DraftDepth
from glimmer_local.sampling.sample import Sampler


@dataclass
class Sequence:
    tokens: "array[int]"  # the prompt's, and then those generated. The cache holds all but the last.
    max_length: int
    cache: PrefixCache
    sampler: Sampler
    constraints: ConstrainedDecoder | None
    draft_depth: DraftDepth  # it starts from what earlier requests have shown of the drafter
    passes: int = 0
    drafts_proposed: int = 0
    drafts_accepted: int = 0

    @property
    def tokens_left(self) -> int:
        return self.max_length - len(self.tokens)

    def sample(self, rows: Tensor) -> Iterator[int]:
        """The next token from each row of logits in turn, for as long as they are asked for.

        A constraint depends on the token before, so under one, each row waits until `constraints` has seen that token.
        """
        position = len(self.tokens)
        constraints = self.constraints
        if constraints is None:
            return self.sampler.choose_each(rows, position)
        return (self.sampler.choose(constraints.rule(logits), position + row) for row, logits in enumerate(rows))

    def extend(self, token: int) -> None:
        """Add a token that a pass has given. That pass wrote the token before it to the cache."""
        self.cache.wrote(self.tokens[-1:])
        self.draft_depth.record_token(token)
        self.tokens.append(token)
