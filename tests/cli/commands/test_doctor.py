import dataclasses
import json

import pytest

from glimmer_local import load
from glimmer_local.tasks.doctor import published
from offload.streamer import Streamer
from quantized.kernels.cpu import packed
from tests.support.commands import GLIMMER, glimmer, process
from tests.support.gpu.fake_cuda import FakeCuda


def examined(*flags):
    result = glimmer("doctor", "--json", *flags)
    report = json.loads(result.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    failed = {name for name, check in checks.items() if check["status"] == "failed"}
    assert (result.exit_code, report["ok"]) == (int(bool(failed)), not failed)
    assert all(bool(check["remedy"]) == (check["status"] in ("failed", "warning")) for check in checks.values())
    return checks, failed


@pytest.mark.parametrize("model", ["nvfp4", pytest.param("smol", marks=pytest.mark.hub)])
def test_it_passes(toy, model):
    result = process([*GLIMMER, "doctor", "-m", toy / model if model == "nvfp4" else model, "--image-max-tokens", 64])
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "No check failed."), result.stdout
    passed = {line[8:27].strip() for line in result.stdout.splitlines() if line.startswith("ok")}
    assert passed >= {
        "versions",
        "device",
        "memory",
        "kernels at load",
        "bfloat16 products",
        "peak memory",
        "streaming",
    }


@pytest.mark.parametrize("from_rows", [0, 49], ids=["always", "only at real shapes"])
def test_a_broken_kernel_fails_it(small, monkeypatch, from_rows):
    right = packed.Product.__call__
    monkeypatch.setattr(packed.Product, "__call__", lambda k, x, m: right(k, x, m) * (1 + (m.shape[0] >= from_rows)))
    checks, failed = examined("-m", small, "--head", "exact")
    assert failed == {"NVFP4 products", *["kernels at load"] * (from_rows == 0)}
    assert "numba" in checks["NVFP4 products"]["remedy"]


def test_so_does_a_block_that_arrives_wrong(small, monkeypatch):
    fetch = Streamer._fetch

    def swapping(streamer, block):
        if len(streamer._banks) == 5:
            streamer._banks[3] = streamer._banks[1]
        fetch(streamer, block)

    monkeypatch.setattr(Streamer, "_fetch", swapping)
    assert examined("-m", small, "--text-only")[1] == {"streaming"}


def test_a_gpu_that_will_not_pin_is_a_warning(small, monkeypatch):
    FakeCuda(eager=True, pin_limit=100 << 20).install(monkeypatch)
    checks, failed = examined("-m", small, "--text-only")
    assert (failed, checks["pinning"]["status"], checks["streaming"]["status"]) == (set(), "warning", "ok")


def test_what_stops_it_is_reported_with_the_rest(small, tmp_path, monkeypatch):
    checks, failed = examined("-m", small, "--vram-budget", "10MB")
    assert (failed, "--vram-budget" in checks["model"]["remedy"], "NVFP4 products" in checks) == ({"model"}, True, True)
    monkeypatch.setattr("glimmer_local.tasks.doctor.machine._driver", lambda: "580.1")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    checks, failed = examined("-m", tmp_path / "missing")
    assert (failed, "CUDA build" in checks["device"]["remedy"]) == ({"device", "model"}, True)


def test_published_outputs_are_checked_on_the_weights_that_they_are_of(toy, monkeypatch):
    """The toy stands in for the 30B, with transformers' tokens for it."""
    from safetensors.torch import load_file

    case = json.loads((toy / "expected.json").read_text())["cases"]["hello"]
    prompt, norm = (
        tuple(case["prompt_token_ids"]),
        load_file(toy / "bf16/model.safetensors")["model.language_model.norm.weight"],
    )
    with load(toy / "bf16", dtype="float32") as model:
        *_, logits = model.logits(list(prompt))
    known = published.Published(
        norm[:3].tolist(), prompt, case["token_ids"][0], prompt, logits[:5].tolist(), case["token_ids"]
    )
    names = {"published answer", "published logits", "published text"}
    monkeypatch.setattr(published, "GLIMMER", known)
    checks, _ = examined("-m", toy / "bf16", "--text-only")
    assert {checks[name]["status"] for name in names} == {"ok"}
    monkeypatch.setattr(published, "GLIMMER", dataclasses.replace(known, answer=7, logits=[30.0], continuation=[7, 7]))
    assert examined("-m", toy / "bf16", "--text-only")[1] == names


def test_the_figures_are_the_published_ones(shared):
    source = json.loads((shared / "checkpoint" / "published-outputs.json").read_text())
    cases = {case["id"]: case for case in source["cases"]}
    text, paris = cases["hf-text"], cases["paris-bos"]
    expected = [list(source["weight_probes"].values())[-1], paris["input_ids"], paris["next_id"], text["input_ids"]]
    expected += [text["first_step_logits_ids_0_to_4"]["sm8x"], text["continuation_ids_reencoded"]]
    assert json.dumps(dataclasses.astuple(published.GLIMMER)) == json.dumps(expected)
