"""The planner's formulas against a count of live bytes, at the 30B's full size."""

import pytest

from tests.support.commands import ask

pytest.importorskip("triton")

from tests.support.gpu.meta_gpu import LARGEST_IMAGE, assert_within_the_plan, on_meta_gpu
from tests.support.live_bytes import trace

MIB, GIB = 2**20, 2**30
RUNS = {
    "24 GB card": ("nvfp4", 22 * 10**9, dict(layers=4, device="cuda", draft="assistant")),
    "8 GB card": ("nvfp4", 7 * GIB, dict(layers=4, device="cuda", head="nvfp4", prefill_chunk=4096)),
    "quantized at load": ("bf16", 11 * GIB, dict(layers=4, device="cuda", quantize="nvfp4", kv_cache="exact")),
    "GGUF": ("gguf", 15 * GIB, dict(layers=4, device="cuda", prefill_chunk=2048, draft="dflash")),
    "CPU": ("nvfp4", 32 * GIB, dict(layers=4, device="cpu", prefill_chunk=2048, draft="assistant")),
    "CPU, bf16": ("bf16", 64 * GIB, dict(layers=4, device="cpu", image_max_tokens=256)),
}
QUICK = "8 GB card", "CPU"
CASES = [pytest.param(*run, id=name, marks=[pytest.mark.slow] * (name not in QUICK)) for name, run in RUNS.items()]


@pytest.mark.parametrize(("release", "budget", "options"), CASES)
def test_live_bytes_stay_within_the_plan_in_every_phase(releases, monkeypatch, release, budget, options):
    options = options | {"draft": releases.get(options.get("draft"), "none")}
    plan, allocated, peaks = trace(monkeypatch, releases[release], budget, **options)
    assert allocated == pytest.approx(sum(plan.resident_bytes.values()) - plan.resident_bytes["runtime"], abs=64)
    counted = {phase: peak - allocated for phase, peak in peaks.items()}
    print({phase: (counted[phase] // MIB, planned // MIB) for phase, planned in plan.transient_bytes.items()})
    for phase, planned in plan.transient_bytes.items():
        assert counted[phase] <= planned <= 1.5 * max(counted[phase], 0) + 64 * MIB, phase


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("release", "drafter", "budget", "architecture"),
    [("nvfp4", "assistant", "7GiB", 86), ("gguf", "dflash", "15GiB", 86), ("nvfp4", None, "11GiB", 75)],
)
def test_smaller_budgets_hold_while_blocks_stream(releases, release, drafter, budget, architecture):
    options = {"draft": releases[drafter], "draft_depth": 15} if drafter else {"draft": "none"}
    with on_meta_gpu(releases[release], architecture, vram_budget=budget, **options) as loaded:
        assert loaded.model.plan.blocks["decoder"]["streamed"] > 0
        assert loaded.model.graphs > 0
        loaded.model.chat(ask("word " * 10, LARGEST_IMAGE), max_tokens=20)
        assert_within_the_plan(loaded.model)
