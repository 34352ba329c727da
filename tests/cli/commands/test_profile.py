import json
import re
import stat
import sys
import xml.etree.ElementTree as ET

import pytest

from glimmer_local import load
from tests.support.commands import ROOT, ask, glimmer, refusal


@pytest.fixture(scope="module")
def saved(small, tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "run.json"
    photo = ROOT / "examples" / "cat.jpg"
    result = glimmer("chat", "Hi", "-m", small, "--image", photo, "--max-tokens", 3, "--memory-profile", path)
    assert re.search(r"peak .* of .* \(.* resident, .* transient\) \| context [\d,]+ \| int8 head", result.stderr)
    return path


def test_the_profile_has_its_documented_shape(saved):
    profile = json.loads(saved.read_text())
    measured = profile["measured"]
    phases = {phase.pop("name"): phase for phase in measured["phases"]}
    assert profile["version"] == 1
    assert measured["source"] == "rss"
    assert phases.keys() == {"load", "vision", "prefill", "decode"}
    assert list(phases["load"]) == ["seconds", "resident_bytes", "transient_bytes", "streamed_bytes"]
    embedding_bytes = 512 * 64 * 2  # The embedding table is the only other thing that stays on disk.
    assert phases["vision"]["streamed_bytes"] == profile["plan"]["host_bytes"]["disk"] - embedding_bytes
    assert max(nbytes for _, nbytes in profile["timeline"]) == measured["peak_bytes"]
    phase_peaks = [phase["resident_bytes"] + phase["transient_bytes"] for phase in phases.values()]
    assert max(*phase_peaks, measured["peak_before_load_bytes"]) == pytest.approx(measured["peak_bytes"], rel=0.01)


def test_a_long_timeline_is_thinned_without_losing_its_peak(small, monkeypatch):
    monkeypatch.setattr("offload.ledger.MAX_POINTS", 8)
    with load(small) as model:
        for _ in range(5):
            model.chat(ask("Hi"), max_tokens=1)
        timeline = model.memory_profile()["timeline"]
    assert len(timeline) <= 8
    assert max(nbytes for _, nbytes in timeline) == model.peak_bytes


def test_the_terminal_view_has_planned_beside_measured(saved):
    shown = glimmer("profile", saved).stdout
    assert max(map(len, shown.splitlines())) <= 80
    assert "within the budget" in shown
    assert re.search(r"planned +measured +planned +measured", shown)
    assert re.search(r"^unaccounted +- +\d", shown, re.MULTILINE)


def test_the_page_draws_the_timeline_under_the_budget_line_and_fetches_nothing(saved, tmp_path):
    assert glimmer("profile", saved, "--html", tmp_path / "run.html").exit_code == 0
    page = (tmp_path / "run.html").read_text()
    assert not re.search(r"<script|src=|href=|url\(", page)
    drawing = ET.fromstring(re.search(r"<svg.*</svg>", page, re.DOTALL)[0])
    heights = [float(point.split(",")[1]) for point in drawing.find("polyline").get("points").split()]
    assert len(heights) == len(json.loads(saved.read_text())["timeline"])
    assert min(heights) > float(drawing.find("line[@class='budget']").get("y1"))


def test_a_refused_run_leaves_a_profile(small, tmp_path):
    path = tmp_path / "run.json"
    refusal("chat", "Hi", "-m", small, "--vram-budget", "1MB", "--memory-profile", path, status=3)
    assert "before there was a plan. The run failed." in glimmer("profile", path, "--html", tmp_path / "a.html").stdout


def test_a_profile_that_could_not_be_written_is_refused_before_loading(small, tmp_path):
    assert "Cannot write" in refusal("chat", "Hi", "-m", small, "--memory-profile", tmp_path / "no" / "p.json")
    assert "is a folder" in refusal("chat", "Hi", "-m", small, "--memory-profile", tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_saved_again_by_an_editor_opens(saved, tmp_path, encoding):
    (tmp_path / "p.json").write_text(json.dumps(json.loads(saved.read_text()), indent=2), encoding, newline="\r\n")
    assert glimmer("profile", tmp_path / "p.json").stdout == glimmer("profile", saved).stdout


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1, "outcome"', '"version": 2, "outcome"', "version is 2"),
        ('"measured"', '"other"', "no 'measured'"),
        ('"name": "load"', '"name": "<script>"', "not one of"),
        ('"timeline": [', '"timeline": [[0, NaN], ', "not a size"),
        ('"timeline"', "", "Expecting"),
    ],
)
def test_a_damaged_profile_is_refused_with_the_reason(saved, tmp_path, old, new, message):
    (tmp_path / "p.json").write_text(saved.read_text().replace(old, new))
    assert message in refusal("profile", tmp_path / "p.json")


def test_the_page_never_overwrites_its_profile(saved):
    assert "overwrite" in refusal("profile", saved, "--html", saved)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
def test_a_profile_and_a_page_keep_the_modes_of_the_files_that_they_replace(small, tmp_path):
    paths = [tmp_path / "run.json", tmp_path / "run.html"]
    for path in paths:
        path.touch()
        path.chmod(0o640)
    refusal("chat", "Hi", "-m", small, "--vram-budget", "1MB", "--memory-profile", paths[0], status=3)
    assert glimmer("profile", paths[0], "--html", paths[1]).exit_code == 0
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o640, 0o640]


def test_a_profile_never_overwrites_an_input(small, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    assert "overwrite" in refusal("chat", "Hi", "-m", small, "--file", notes, "--memory-profile", notes)
    assert notes.read_text() == "mine"
