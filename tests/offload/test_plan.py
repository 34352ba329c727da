from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from offload.plan import Footprint, PrefillSchedule, minimum_budget_bytes, plan

sizes = st.integers(0, 500)
schedules = st.lists(st.builds(PrefillSchedule, st.just(256), st.just(2048), sizes, sizes), min_size=1, max_size=3).map(
    tuple
)
footprints = st.builds(
    Footprint,
    runtime_bytes=sizes,
    decoder_banks=st.lists(st.integers(1, 300), min_size=1, max_size=52).map(tuple),
    head_bytes=sizes,
    vision_banks=st.lists(st.integers(1, 200), max_size=4).map(tuple),
    kv_cache_bytes=sizes,
    load_bytes=sizes,
    vision_bytes=sizes,
    decode_bytes=sizes,
    resident_schedules=schedules,
    streaming_schedules=schedules,
    drafter_bytes=sizes,
    table_bytes=sizes,
    pageable_bytes=sizes,
)


@given(footprints, st.lists(st.integers(0, 14_000), min_size=2, max_size=6))
def test_the_peak_is_within_the_budget_and_more_budget_never_streams_more(footprint, extras):
    budgets = [minimum_budget_bytes(footprint) + extra for extra in sorted(extras)]
    plans = [plan(footprint, budget) for budget in budgets]
    assert all(found.peak_bytes <= budget for found, budget in zip(plans, budgets, strict=True))
    assert all(len(larger.streamed) <= len(smaller.streamed) for smaller, larger in pairwise(plans))


@given(footprints)
def test_the_quoted_minimum_is_accepted_and_one_byte_less_is_not(footprint):
    least = minimum_budget_bytes(footprint)
    assert plan(footprint, least).peak_bytes == least
    assert plan(footprint, least - 1) is None


@given(footprints, st.integers(0, 12_000))
def test_streamed_blocks_are_evenly_spaced_around_the_pass(footprint, extra):
    streamed = plan(footprint, minimum_budget_bytes(footprint) + extra).streamed
    gaps = [b - a for a, b in pairwise([*streamed, *(len(footprint.decoder_banks) + first for first in streamed[:1])])]
    assert min(gaps, default=1) >= 1
    assert max(gaps, default=0) - min(gaps, default=0) <= 1


@given(footprints, st.integers(0, 12_000), st.integers(0, 6_000))
def test_every_weight_is_in_one_place_and_the_host_budget_holds(footprint, extra, host_budget):
    found = plan(footprint, minimum_budget_bytes(footprint) + extra, host_budget)
    weights = sum(footprint.decoder_banks) + sum(footprint.vision_banks) + footprint.table_bytes
    assert found.resident_bytes["decoder"] + sum(found.host_bytes.values()) == weights + footprint.pageable_bytes
    assert found.host_bytes["pinned"] <= host_budget
    assert found.resident_bytes["drafter"] == footprint.drafter_bytes
