"""The planner: a pure function from byte counts and a budget to a placement."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

SLOTS = 2  # one to compute on and one to fill. A third would only evict another block.


@dataclass(frozen=True)
class Pace:
    """A way to run prefill. A block is fetched once for each segment, and runs over it in chunks."""

    chunk_rows: int
    segment_rows: int
    prefill_bytes: int


@dataclass(frozen=True)
class Footprint:
    """What a model needs, wherever its blocks go."""

    runtime_bytes: int
    decoder_banks: tuple[int, ...]
    head_bytes: int
    vision_banks: tuple[int, ...]  # always streamed
    kv_cache_bytes: int
    load_bytes: int
    vision_bytes: int
    decode_bytes: int
    paces: tuple[Pace, ...]  # fastest first


@dataclass(frozen=True)
class Plan:
    footprint: Footprint
    streamed: tuple[int, ...]  # decoder block numbers
    slots: int
    pace: Pace

    @cached_property
    def resident_bytes(self) -> dict[str, int]:
        needs = self.footprint
        streamed = [needs.decoder_banks[block] for block in self.streamed]
        return {
            "runtime": needs.runtime_bytes,
            "decoder": sum(needs.decoder_banks) - sum(streamed),
            "head": needs.head_bytes,
            "vision": 0,
            "drafter": 0,
            "kv_cache": needs.kv_cache_bytes,
            "staging": max(self.slots * max(streamed, default=0), SLOTS * max(needs.vision_banks, default=0)),
        }

    @property
    def transient_bytes(self) -> dict[str, int]:
        needs = self.footprint
        return {
            "load": needs.load_bytes,
            "vision": needs.vision_bytes,
            "prefill": self.pace.prefill_bytes,
            "decode": needs.decode_bytes,
        }

    @property
    def peak_bytes(self) -> int:
        return sum(self.resident_bytes.values()) + max(self.transient_bytes.values())


def plan(footprint: Footprint, budget_bytes: int) -> Plan | None:
    """The best plan that fits, or None if the budget is below `minimum_budget_bytes`."""
    return next((candidate for candidate in _candidates(footprint) if candidate.peak_bytes <= budget_bytes), None)


def minimum_budget_bytes(footprint: Footprint) -> int:
    return min(candidate.peak_bytes for candidate in _candidates(footprint))


def _candidates(footprint: Footprint) -> Iterator[Plan]:
    """Best first. The order does not depend on the budget, so more budget can never stream more."""
    blocks = len(footprint.decoder_banks)
    placements = [(count, SLOTS) for count in range(blocks + 1)] + [(blocks, 1)]
    for count, slots in placements:
        for pace in footprint.paces:
            if count or pace.segment_rows == pace.chunk_rows:  # long segments only save transfers
                yield Plan(footprint, _evenly_spaced(count, blocks), slots, pace)


def _evenly_spaced(count: int, blocks: int) -> tuple[int, ...]:
    """Each transfer then hides behind the same amount of resident work."""
    return tuple((2 * turn + 1) * blocks // (2 * count) for turn in range(count))
