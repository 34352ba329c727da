import json
import socket
import sys
from types import SimpleNamespace

import pytest

from glimmer_local.checkpoint.drafters import PUBLISHERS
from glimmer_local.checkpoint.hub import client
from glimmer_local.checkpoint.locate import ALIASES
from tests.support.commands import GLIMMER, process
from tests.support.fake_hub import serve
from tests.support.terminal import exit_status, in_terminal

HEADER_BYTES = 40_000  # the weights are ten times that
# The toy's drafter is a third of its size, and would not pay on a CPU unless arithmetic cost nothing.
WITH_A_FREE_DRAFTER = "import cli.main, glimmer_local.planning.speed as s; s.FLOPS_A_BYTE['cpu'] = 1e9; cli.main.main()"


@pytest.fixture
def home(tmp_path):
    return {"HF_HOME": tmp_path / "hf", "HF_HUB_CACHE": tmp_path / "hf" / "hub", "HF_HUB_OFFLINE": 0}


def weight_bytes(requests):
    return sum(sent for _, path, sent in requests if path.endswith(".safetensors"))


def downloads(requests):
    return {path.split("/")[-1] for method, path, _ in requests if method == "GET" and "/resolve/" in path}


def test_only_the_files_needed_are_fetched_and_then_the_network_is_left_alone(small, copy_of, home):
    folder = copy_of(small)
    for name in ("README.md", "pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (folder / name).write_text("not needed")
    command = [*GLIMMER, "chat", "Hi", "-m", "owner/model", "--json", "--max-tokens", 2]
    with serve({"owner/model": folder}) as (endpoint, requests):
        first = process(command, HF_ENDPOINT=endpoint, **home)
        assert first.returncode == 0, first.stderr
        assert "Downloading" in first.stderr
        assert downloads(requests) == {path.name for path in small.iterdir()}

        requests.clear()
        second = process(command, HF_ENDPOINT=endpoint, **home)
        assert json.loads(second.stdout)["token_ids"] == json.loads(first.stdout)["token_ids"]
        assert requests == []

        next(home["HF_HUB_CACHE"].glob("models--owner--model/snapshots/*/model.safetensors")).resolve().unlink()
        assert process(command, HF_ENDPOINT=endpoint, **home).returncode == 0
        assert downloads(requests) == {"model.safetensors"}


@pytest.mark.parametrize(("offline", "why"), [(0, "no such model on the hub"), (1, "HF_HUB_OFFLINE is set")])
def test_when_the_default_model_cannot_be_had_it_says_why_and_uses_no_other(small, home, offline, why):
    with serve({ALIASES["smol"]: small}) as (endpoint, requests):
        result = process([*GLIMMER, "chat", "Hi"], HF_ENDPOINT=endpoint, **home | {"HF_HUB_OFFLINE": offline})
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith(f"Error: Cannot fetch {ALIASES['glimmer']}: ")
    assert why in result.stderr
    assert "-m smol" in result.stderr
    assert not any("Smol" in path for _, path, _ in requests)


def test_a_terminal_is_asked_before_a_large_download(small, home):
    with (
        serve({"owner/model": small}, claimed_bytes=2_500_000_000) as (endpoint, requests),
        in_terminal("chat", "Hi", "-m", "owner/model", HF_ENDPOINT=endpoint, **home) as child,
    ):
        child.expect_exact("2.5 GB. Fetch it? [y/N]")
        child.sendline("n")
        child.expect_exact("was not downloaded")
        assert exit_status(child) == 2
    assert weight_bytes(requests) < HEADER_BYTES


def test_a_download_that_the_disk_cannot_hold_is_not_begun(small, home):
    with serve({"owner/model": small}, claimed_bytes=10**18) as (endpoint, requests):
        result = process([*GLIMMER, "chat", "Hi", "-m", "owner/model"], HF_ENDPOINT=endpoint, **home)
    assert result.returncode == 2
    assert "set HF_HOME" in result.stderr
    assert weight_bytes(requests) < HEADER_BYTES


@pytest.mark.parametrize("ranges", [True, False], ids=["hub", "mirror without ranges"])
def test_a_plan_reads_only_headers(small, home, ranges):
    command = [*GLIMMER, "plan", "--json", "--device", "cuda", "--vram-budget", "2GB", "--host-budget", "1GB", "-m"]
    with serve({"owner/model": small}, ranges=ranges) as (endpoint, requests):
        remote = process([*command, "owner/model"], HF_ENDPOINT=endpoint, **home)
    assert json.loads(remote.stdout) == json.loads(process([*command, small]).stdout)
    assert not list(home["HF_HOME"].rglob("*.safetensors"))
    assert not ranges or weight_bytes(requests) < HEADER_BYTES


def test_a_budget_too_small_is_refused_before_a_large_download(small, home):
    with serve({"owner/model": small}, claimed_bytes=2_500_000_000) as (endpoint, requests):
        command = [*GLIMMER, "chat", "Hi", "-m", "owner/model", "--vram-budget", "100MB"]
        assert process(command, HF_ENDPOINT=endpoint, **home).returncode == 3
    assert weight_bytes(requests) < HEADER_BYTES


def test_a_gguf_is_chosen_by_its_quantization_and_comes_with_its_tower(toy, home):
    repository, tower = ALIASES["glimmer-gguf"].partition(":")[0], "mmproj-toy-F16.gguf"
    command = [*GLIMMER, "chat", "What is in this image?", "--image", toy / "red-blue.png", "--temperature", 0, "-m"]
    with serve({repository: toy / "gguf"}) as (endpoint, requests):
        home |= {"HF_ENDPOINT": endpoint}
        planned = process([*GLIMMER, "plan", "--json", "-m", f"{repository}:f16"], **home)
        assert json.loads(planned.stdout)["blocks"]["vision"]["streamed"] == 5
        assert not list(home["HF_HOME"].rglob("*.gguf"))
        assert "It has toy-F16.gguf, toy-Q4_K_M.gguf" in process([*command, repository], **home).stderr
        command = [sys.executable, "-c", WITH_A_FREE_DRAFTER, *command[len(GLIMMER) :]]
        for expected in ({"toy-Q4_K_M.gguf", tower, "dflash-toy-Q8_0.gguf"}, set()):
            requests.clear()
            assert process([*command, "glimmer-gguf"], **home).stdout == "Left is red and right is blue.\n"
            assert downloads(requests) == expected
            next(home["HF_HUB_CACHE"].glob("*/refs/main")).write_text("d" * 40)  # as a later download of another would
    assert requests == []


def test_auto_fetches_the_publishers_drafter_or_says_why_not(toy, home):
    model, assistant = ALIASES["glimmer"], PUBLISHERS[ALIASES["glimmer"]]
    command = [sys.executable, "-c", WITH_A_FREE_DRAFTER, "chat", "Count to 30.", "--json", "--temperature", 0]
    with serve({model: toy / "nvfp4"}) as (endpoint, _):
        result = process(command, HF_ENDPOINT=endpoint, **home)
    assert f"Warning: The drafter is left out. Cannot fetch {assistant}" in result.stderr
    assert json.loads(result.stdout)["draft"]["proposed"] == 0
    with serve({model: toy / "nvfp4", assistant: toy / "assistant"}) as (endpoint, requests):
        for fetched in ({"config.json", "model.safetensors"}, set()):
            requests.clear()
            assert json.loads(process(command, HF_ENDPOINT=endpoint, **home).stdout)["draft"]["accepted"] > 30
            assert downloads(requests) == fetched


def test_the_progress_of_a_xet_download_only_rises():
    xet, seen = pytest.importorskip("huggingface_hub.utils._xet_progress_reporting"), []
    if not hasattr(xet, "XetDownloadProgressReporter"):
        pytest.skip("this huggingface_hub drives only one bar")
    bar = client._reporting_bar(seen.append)
    rates = dict(total_bytes=100, total_bytes_completion_rate=1, total_transfer_bytes_completion_rate=1)
    with xet.XetDownloadProgressReporter(reconstruction_desc="", total=100, log_level=0, tqdm_class=bar) as reporter:
        for written, received in [(0, 40), (10, 80), (100, 103)]:
            counts = dict(total_bytes_completed=written, total_transfer_bytes_completed=received)
            reporter.update_progress(SimpleNamespace(**counts, **rates))
    assert seen == sorted(seen)
    assert (seen[0], seen[-1]) == (40, 100)


def test_a_hub_that_never_answers_is_given_up_on(home):
    impatient = (
        "import cli.main, glimmer_local.checkpoint.hub.client as hub; hub.TIMEOUT_SECONDS = 0.2; cli.main.main()"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        result = process([sys.executable, "-c", impatient, "chat", "Hi", "-m", "a/b"], HF_ENDPOINT=endpoint, **home)
    assert result.returncode == 2
    assert "timed out" in result.stderr
