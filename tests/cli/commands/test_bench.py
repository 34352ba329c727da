import json
from statistics import median
from types import SimpleNamespace

import pytest

from benchmarks import synthetic
from glimmer_local import load
from glimmer_local.engine.runner import Runner
from tests.support.commands import ask, glimmer, refusal
from tests.support.placement import force_streaming


def test_it_reports_the_work_that_it_did(small, monkeypatch):
    step, positions = Runner.step, []
    monkeypatch.setattr(Runner, "step", lambda r, tokens, at: (positions.append(at), step(r, tokens, at))[1])
    force_streaming(monkeypatch, [1])
    flags = "bench", "-m", small, "--prompt-tokens", 50, "--new-tokens", 4, "--rounds", 2, "--no-latencies"
    found = json.loads(glimmer(*flags, "--json").stdout)
    assert positions[1:] == [50, 51, 52, 53] * 2
    prefill_s, decode_s = map(median, zip(*found["rounds"], strict=True))
    assert (found["prefill_tokens_s"], found["decode_tokens_s"]) == pytest.approx((50 / prefill_s, 4 / decode_s))
    assert found["shares"]["memory"] == pytest.approx(found["read_bytes"] * 4 / decode_s / found["limits"]["memory"])
    assert 5 * found["streamed_bytes"] < found["read_bytes"]
    assert all(words in glimmer(*flags).stdout for words in ("Prefill, 50 tokens", "of memory bandwidth", "Streamed"))


def test_it_reports_the_latencies_of_the_work_that_it_names(small, tmp_path, monkeypatch):
    """The clock moves only as the runner works."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("glimmer_local.engine.timing.latencies.time", SimpleNamespace(perf_counter=lambda: clock.now))

    def costs(method, seconds):
        work = getattr(Runner, method)

        def timed(runner, *arguments):
            clock.now += seconds(*arguments)
            return work(runner, *arguments)

        monkeypatch.setattr(Runner, method, timed)

    costs("target_pass", lambda tokens, position: len(tokens) / 1000 + (0.05 if position == 1280 else 0))
    costs("observe_pass", lambda rows, position: 0.002)
    costs("draft", lambda tokens: 0.003)
    costs("prefill", lambda prompt, boundaries: len(prompt.token_ids) / 100)
    costs("encode", lambda picture: picture.width * picture.height / 28**2)
    drafter = synthetic.write_drafter(tmp_path, synthetic.small_config(), layers=1, taps=[1])
    flags = "bench", "-m", small, "--draft", drafter, "--image-max-tokens", 16, "--rounds", 1
    found = json.loads(glimmer(*flags, "--json").stdout)
    assert found["pass_ms"] == pytest.approx({"1": 1, "16": 16, "64": 64})
    assert found["draft_ms"] == pytest.approx(2 + 3)
    assert found["short_prompt_ms"] == pytest.approx(1000)
    assert found["worst_token_ms"] == pytest.approx(1 + 50 + 2)
    assert found["vision_s"] == pytest.approx(16)
    shown = glimmer(*flags).stdout
    for words in ("A pass of 64 rows", "The drafter's turn", "slowest of 256", "of 100 tokens", "The largest image"):
        assert words in shown


def test_a_latency_that_does_not_apply_is_null(small):
    flags = "--text-only", "--context", 60, "--prompt-tokens", 20, "--json"
    found = json.loads(glimmer("bench", "-m", small, *flags).stdout)
    assert [rows for rows, ms in found["pass_ms"].items() if ms is None] == ["64"]
    for name in ("draft_ms", "short_prompt_ms", "worst_token_ms", "vision_s"):
        assert found[name] is None


def test_it_leaves_a_model_as_it_found_it(small):
    with load(small, image_max_tokens=16) as model:
        before = model.chat(ask("Hello"), max_tokens=5).token_ids
        model.bench(300, 3, rounds=1)
        assert model.chat(ask("Hello"), max_tokens=5).token_ids == before


def test_what_cannot_be_measured_is_refused(small):
    assert "--new-tokens" in refusal("bench", "-m", small, "--new-tokens", 0)
    assert "8,224 tokens" in refusal("bench", "-m", small, "--prompt-tokens", "8K", status=3)
