import json
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from glimmer_local import load
from glimmer_local.engine.sample import Sampler
from tests.support.commands import ask


@given(st.floats(0.2, 3), st.integers(1, 60), st.floats(0.05, 0.99), st.floats(0, 0.5), st.integers(0, 99))
def test_the_filters_agree_with_transformers(temperature, top_k, top_p, min_p, seed):
    import transformers

    logits = 3 * torch.randn(50, generator=torch.Generator().manual_seed(seed))
    scores = logits[None].double()
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    ids, chances = Sampler(temperature, top_k, top_p, min_p, 0).candidates(logits)
    torch.testing.assert_close(torch.zeros(50).double().index_put((ids,), chances), scores[0].softmax(0))


def test_draws_follow_the_distribution():
    chances, sampler = torch.tensor([0.1, 0.5, 0.15, 0.25]), Sampler(1, 0, 1, 0, seed=7)
    counts = Counter(sampler.choose(chances.log(), position) for position in range(4000))
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(chances.tolist(), abs=0.025)


def test_the_defaults_are_the_checkpoints_and_a_seed_repeats(small, copy_of):
    folder = copy_of(small)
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
