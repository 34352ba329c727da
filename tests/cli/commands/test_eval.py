import json

import pytest
import torch
import transformers

from benchmarks import synthetic
from benchmarks.quality import MODEL, english
from tests.support import oracle
from tests.support.commands import glimmer, refusal


def evaluate(model, path, *flags):
    result = glimmer("eval", "--json", "-m", model, "--text", path, *flags)
    assert result.exit_code == 0, result.stderr
    assert "Warning" not in result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(english(), "utf-8")
    return tmp_path / "text.txt"


def test_its_figures_are_what_transformers_gives(tmp_path, text):
    """The oracle is run twice: as it is, and with its head rounded to int8."""
    network = oracle.write_random_glimmer(tmp_path / "m", synthetic.small_config()).model
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "m")(english()[:400], return_tensors="pt").input_ids
    with torch.no_grad():
        p = network(input_ids=ids[:, :299]).logits[0].double().log_softmax(-1)
        steps = network.lm_head.weight.abs().amax(1, keepdim=True) / 127
        network.lm_head.weight.copy_((network.lm_head.weight / steps).round() * steps)
        q = network(input_ids=ids[:, :299]).logits[0].double().log_softmax(-1)
    found = evaluate(tmp_path / "m", text, "--max-tokens", 300, "--dtype", "float32", "--head", "int8")
    assert found["tokens"] == 300
    for key, logprobs in [("exact_perplexity", p), ("perplexity", q)]:
        assert found[key] == pytest.approx(float(torch.nn.functional.nll_loss(logprobs, ids[0, 1:300]).exp()), rel=1e-4)
    assert found["kl_mean"] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.02)
    assert found["top1_agreement"] == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).double().mean()), abs=0.004)


@pytest.mark.slow
def test_the_divergence_rises_as_the_widths_fall(tmp_path, text):
    model = synthetic.write_checkpoint(tmp_path / "m", synthetic.small_config(4, head_dim=64))
    widths = ("exact", "k8v8", "k6v4", "k5v4", "k4v4", "k4v2")
    flags = "--max-tokens", 2400, "--dtype", "float32"
    found = [evaluate(model, text, *flags, "--kv-cache", width)["kl_mean"] for width in widths]
    assert found[0] < 1e-7
    assert found == sorted(set(found))


@pytest.mark.hub
@pytest.mark.slow
def test_k5v4_costs_a_trained_model_next_to_nothing(text):
    found = evaluate(MODEL, text, "--max-tokens", 3072, "--dtype", "float32")
    assert 1e-6 < found["kl_mean"] <= 2e-4
    assert found["top1_agreement"] > 0.98


def test_it_says_when_it_used_only_a_part(small, text):
    result = glimmer("eval", "-m", small, "--text", text, "--context", 100)
    assert "Only the first 100 tokens" in result.stderr
    assert "Mean KL" in result.stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_saved_on_windows_scores_the_same(small, tmp_path, encoding):
    (tmp_path / "a").write_text("Żółć <|eot|>\nand a second line.\n", "utf-8")
    (tmp_path / "b").write_text("Żółć <|eot|>\nand a second line.\n", encoding, newline="\r\n")
    found = evaluate(small, tmp_path / "a")
    assert found["tokens"] == 1 + (tmp_path / "a").stat().st_size
    assert evaluate(small, tmp_path / "b") == found


def test_bad_input_is_named(small, text, photo, tmp_path):
    (tmp_path / "empty").touch()
    assert "No such file" in refusal("eval", "-m", small, "--text", tmp_path / "missing")
    assert "not UTF-8" in refusal("eval", "-m", small, "--text", photo)
    assert "two tokens" in refusal("eval", "-m", small, "--text", tmp_path / "empty")
    assert "holds 4,096" in refusal("eval", "-m", small, "--text", text, "--max-tokens", "8K", status=3)
    assert "--kv-cache exact" in refusal("eval", "-m", small, "--text", text, "--kv-cache", "k5v4")
