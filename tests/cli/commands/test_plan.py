import json
import re

import pytest

from glimmer_local import DoesNotFitError, plan
from tests.support.commands import GLIMMER, chat_json, glimmer, process, refusal

MIB = 2**20


def plan_json(model, budget, *flags):
    result = glimmer("plan", "--json", "-m", model, "--device", "cuda", "--vram-budget", budget, *flags)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


def test_the_30b_streams_nothing_of_its_decoder_in_22gb(releases):
    found = plan_json(releases["nvfp4"], "22GB", "--context", "128K", "--host-budget", "0")
    assert (found["version"], found["device"], found["context"]) == (1, "cuda", 131072)
    assert found["blocks"] == {"decoder": {"resident": 52, "streamed": 0}, "vision": {"resident": 0, "streamed": 50}}
    resident, transient = found["resident_bytes"], found["transient_bytes"]
    assert list(resident) == ["runtime", "decoder", "head", "vision", "drafter", "kv_cache", "checkpoints", "staging"]
    assert list(transient) == ["load", "vision", "prefill", "decode"]
    assert found["peak_bytes"] == sum(resident.values()) + max(transient.values()) <= found["budget_bytes"] == 22e9
    assert transient["vision"] <= 400 * MIB <= resident["runtime"]
    assert (resident["vision"], resident["staging"] // MIB, found["host_bytes"]["pinned"]) == (0, 141, 0)


@pytest.mark.parametrize(("budget", "most"), [("15GiB", 8), ("11GiB", 24), ("7GiB", 40)])
def test_smaller_cards_stream_few_blocks_at_full_context(releases, budget, most):
    found = plan_json(releases["nvfp4"], budget, "--context", "128K")
    assert found["settings"]["kv_cache"] == "k5v4"
    assert 0 < found["blocks"]["decoder"]["streamed"] <= most
    assert found["host_bytes"]["pageable"] >= 4 * 91 * MIB  # the checkpoints of the rings


@pytest.mark.parametrize(
    ("release", "flags", "head", "mib"),
    [
        ("nvfp4", [], "int8", 1283),
        ("nvfp4", ["--head", "exact"], "exact", 2565),
        ("nvfp4", ["--head", "nvfp4"], "nvfp4", 721),
        ("nvfp4", ["--dtype", "float32"], "exact", 2565),
        ("bf16", [], "exact", 2565),
        ("bf16", ["--quantize", "nvfp4"], "int8", 1283),
    ],
)
def test_what_auto_makes_of_the_head(releases, release, flags, head, mib):
    found = plan_json(releases[release], "22GB", *flags)
    assert (found["settings"]["head"], found["resident_bytes"]["head"] // MIB) == (head, mib)


@pytest.mark.parametrize(("head", "most"), [("int8", 0.1), ("nvfp4", 1.0)])
def test_a_packed_head_stays_near_the_exact_one(small, head, most):
    def logprobs(head):
        reply = chat_json("Hi", "-m", small, "--head", head, "--max-tokens", 1, "--logprobs", 512)
        return [value for _, value in sorted(reply["logprobs"][0])]

    assert 0 < max(abs(a - b) for a, b in zip(logprobs(head), logprobs("exact"), strict=True)) < most


@pytest.mark.parametrize(("release", "budget", "best"), [("bf16", "22GB", "--quantize"), ("nvfp4", "11GiB", "--head")])
def test_each_hint_pays_what_it_promises(releases, release, budget, best):
    *hints, last = plan_json(releases[release], budget)["hints"]
    assert any(hint.startswith(f"{best} nvfp4") for hint in hints)
    for hint in hints:
        promise = re.fullmatch(r"(.*) would stream (\w+) decoder blocks? instead of (\d+)\.(.*)", hint)
        flag, after, before, caveat = promise.groups()
        assert caveat == (" `glimmer eval` shows its cost in quality." if "nvfp4" in flag else "")
        streamed = plan_json(releases[release], budget, *flag.split())["blocks"]["decoder"]["streamed"]
        assert streamed == int(after.replace("no", "0")) < int(before)
    assert plan_json(releases[release], re.search(r"\d+MiB", last)[0])["hints"] == []


def test_the_table_fits_80_columns_and_says_what_auto_chose(releases):
    lines = glimmer("plan", "-m", releases["nvfp4"], "--device", "cuda", "--vram-budget", "15GiB").stdout.splitlines()
    assert max(map(len, lines)) <= 80
    assert re.fullmatch(r"\[r+#+h+k+s+t*\.*\]", lines[2].strip())
    assert any(re.search(r"Auto chose .*head int8", line) for line in lines)
    assert any(re.search(r"decoder +\d+\.\d\d GiB +\d+ blocks resident, \d+ streamed", line) for line in lines)


def test_the_quoted_minimum_is_accepted_and_one_byte_less_is_not(releases):
    flags = "-m", releases["nvfp4"], "--device", "cuda"
    message = refusal("plan", *flags, "--vram-budget", "1GB", status=3)
    least, rounded = int(re.search(r"(\d+) bytes", message)[1]), re.search(r"--vram-budget (\w+)", message)[1]
    assert plan(releases["nvfp4"], device="cuda", vram_budget=least).peak_bytes == least
    assert plan_json(releases["nvfp4"], rounded)["minimum_budget_bytes"] == least
    with pytest.raises(DoesNotFitError):
        plan(releases["nvfp4"], device="cuda", vram_budget=least - 1)


def test_plan_and_chat_agree_to_the_byte(small, tmp_path):
    flags = ["-m", small, "--device", "cpu", "--vram-budget", "2GB"]
    planned = json.loads(process([*GLIMMER, "plan", "--json", *flags]).stdout)
    process([*GLIMMER, "chat", "Hi", "--max-tokens", 1, "--memory-profile", tmp_path / "p.json", *flags])
    assert json.loads((tmp_path / "p.json").read_text())["plan"] == planned


@pytest.mark.parametrize("budget", [[], ["--vram-budget", "90%"]])
def test_a_gpu_that_is_not_here_needs_a_size(small, budget):
    assert "such as --vram-budget 22GB" in refusal("plan", "-m", small, "--device", "cuda", *budget)
