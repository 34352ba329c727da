import json
import random
from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import synthetic
from glimmer_local import load
from glimmer_local.sampling.sample import Sampler
from tests.support.commands import ask


@given(st.floats(0.2, 3), st.integers(0, 60), st.floats(0.05, 0.99), st.floats(0, 0.5), st.integers(0, 99))
def test_the_filters_agree_with_transformers(temperature, top_k, top_p, min_p, seed):
    import transformers

    logits = 3 * torch.randn(50, generator=torch.Generator().manual_seed(seed))
    scores = logits[None].double()
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or 50),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    (ids,), (weights,) = Sampler(temperature, top_k, top_p, min_p, 0).candidates(logits[None])
    chances = torch.zeros(50).double().index_put((ids,), weights / weights.sum())
    torch.testing.assert_close(chances, scores[0].softmax(0))


def choose_by_sorting(sampler, logits, position):
    """The plain way, which fixes what a seed means."""
    values, ids = logits.topk(min(sampler.top_k or len(logits), len(logits)))
    chances = (values.double() / sampler.temperature).softmax(0)
    kept = (chances.cumsum(0) - chances < sampler.top_p) & (chances >= sampler.min_p * chances[0]) & (chances > 0)
    kept[0] = True
    ids, order = ids[kept].sort()
    cumulative = (chances[kept] / chances[kept].sum())[order].cumsum(0)
    draw = random.Random(f"{sampler.seed}:{position}").random()
    return int(ids[min(int(torch.searchsorted(cumulative, draw, right=True)), len(ids) - 1)])


samplers = st.builds(
    Sampler,
    temperature=st.sampled_from([0.01, 0.7, 1, 5]),
    top_k=st.sampled_from([0, 0, 1, 64, 5000]),
    top_p=st.sampled_from([0, 0.3, 0.95, 0.999999, 1]),
    min_p=st.sampled_from([0, 0, 0.05, 1]),
    seed=st.integers(0, 99),
)


@given(samplers, st.sampled_from([0.1, 1, 4]), st.booleans(), st.sampled_from(["cpu", "gpu"]))
def test_a_seed_draws_what_sorting_the_whole_vocabulary_would(sampler, spread, masked, family):
    rows = spread * torch.randn(4, 20_000, generator=torch.Generator().manual_seed(sampler.seed))
    if masked:  # as under a schema
        rows[:, 7:] = -torch.inf
    expected = [choose_by_sorting(sampler, logits, 30 + number) for number, logits in enumerate(rows)]
    with mock.patch("quantized.kernels.select.family", return_value=family):
        assert list(map(sampler.chooser(rows, range(30, 34)), range(4))) == expected


def test_without_top_k_almost_none_of_the_vocabulary_is_sorted(monkeypatch):
    sorted_counts = []

    def counting_sort(values, **options):
        sorted_counts.append(len(values))
        return torch.sort(values, **options)

    monkeypatch.setattr(torch.Tensor, "sort", counting_sort)
    logits = torch.randn(202_048, generator=torch.Generator().manual_seed(0))
    Sampler(1, 0, 0.95, 0, seed=0).choose(logits, 0)
    assert 0 < sum(sorted_counts) < len(logits) / 100


def test_draws_follow_the_distribution():
    chances = torch.tensor([0.1, 0.5, 0.15, 0.25])
    sampler = Sampler(1, 0, 1, 0, seed=7)
    counts = Counter(sampler.choose(chances.log(), position) for position in range(4000))
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(chances.tolist(), abs=0.025)


def test_the_defaults_are_the_checkpoints_and_a_seed_repeats(small, copy_of):
    folder = synthetic.make_endless(copy_of(small))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 3, "eos_token_id": []}))
    with load(folder) as model:
        replies = [model.chat(ask("Hi"), max_tokens=40, logprobs=3, seed=seed) for seed in (1, 1, 2)]
    assert replies[0].token_ids == replies[1].token_ids != replies[2].token_ids
    steps = zip(replies[0].token_ids, replies[0].logprobs, strict=True)
    assert {[listed for listed, _ in step].index(token) for token, step in steps} == {0, 1, 2}


def test_a_checkpoint_that_does_not_sample_is_greedy_until_asked(small):
    with load(small) as model:
        plain, greedy, sampled = (
            model.chat(ask("Hi"), max_tokens=12, seed=3, **options).token_ids
            for options in ({}, {"temperature": 0}, {"top_p": 0.9})
        )
    assert plain == greedy != sampled
