import pytest
import torch
import transformers

from benchmarks import synthetic
from benchmarks.quality import MODEL, english
from tests.support import oracle
from tests.support.commands import command_json, glimmer, refusal


def evaluate(model, path, *flags):
    return command_json("eval", "-m", model, "--text", path, *flags)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(english(), "utf-8")
    return tmp_path / "text.txt"


def test_perplexity_kl_and_agreement_are_what_transformers_gives(tmp_path, text):
    """transformers is run twice: as it is, and with its head rounded to int8."""
    model = tmp_path / "model"
    network = oracle.write_random_glimmer(model, synthetic.small_config()).model
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    token_ids = tokenizer(english()[:400], return_tensors="pt").input_ids[0, :300]

    def logprobs():
        return network(input_ids=token_ids[None, :-1]).logits[0].double().log_softmax(-1)

    def perplexity(logprobs):
        return float(torch.nn.functional.nll_loss(logprobs, token_ids[1:]).exp())

    with torch.no_grad():
        exact = logprobs()
        head = network.lm_head.weight
        steps = head.abs().amax(1, keepdim=True) / 127
        head.copy_((head / steps).round() * steps)
        rounded = logprobs()
    divergence = (exact.exp() * (exact - rounded)).sum(-1).mean()
    agreement = (exact.argmax(-1) == rounded.argmax(-1)).double().mean()

    report = evaluate(model, text, "--max-tokens", 300, "--dtype", "float32", "--head", "int8")
    assert report["tokens"] == 300
    assert report["exact_perplexity"] == pytest.approx(perplexity(exact), rel=1e-4)
    assert report["perplexity"] == pytest.approx(perplexity(rounded), rel=1e-4)
    assert report["kl_mean"] == pytest.approx(float(divergence), rel=0.02)
    assert report["top1_agreement"] == pytest.approx(float(agreement), abs=0.004)


@pytest.mark.slow
def test_the_divergence_rises_as_the_kv_cache_gets_fewer_bits(tmp_path, text):
    model = synthetic.write_checkpoint(tmp_path / "m", synthetic.small_config(4, head_dim=64))
    widths = ("exact", "k8v8", "k5v4", "k4v4", "k4v2")
    flags = "--max-tokens", 1800, "--dtype", "float32"
    divergences = [evaluate(model, text, *flags, "--kv-cache", width)["kl_mean"] for width in widths]
    assert divergences[0] < 1e-7
    assert divergences == sorted(set(divergences))


@pytest.mark.hub
@pytest.mark.slow
def test_k5v4_costs_a_trained_model_next_to_nothing(text):
    report = evaluate(MODEL, text, "--max-tokens", 2048, "--dtype", "float32")
    assert 1e-6 < report["kl_mean"] <= 2e-4
    assert report["top1_agreement"] > 0.98


def test_eval_says_when_it_used_only_a_part_of_the_text(small, text):
    result = glimmer("eval", "-m", small, "--text", text, "--context", 100)
    assert "Only the first 100 tokens" in result.stderr
    assert "Mean KL" in result.stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_saved_on_windows_scores_the_same(small, tmp_path, encoding):
    (tmp_path / "a").write_text("Żółć <|eot|>\nand a second line.\n", "utf-8")
    (tmp_path / "b").write_text("Żółć <|eot|>\nand a second line.\n", encoding, newline="\r\n")
    report = evaluate(small, tmp_path / "a")
    assert report["tokens"] == 1 + (tmp_path / "a").stat().st_size
    assert evaluate(small, tmp_path / "b") == report


def test_bad_input_to_eval_is_refused_with_the_reason(small, text, photo, tmp_path):
    (tmp_path / "empty").touch()
    assert "No such file" in refusal("eval", "-m", small, "--text", tmp_path / "missing")
    assert "not UTF-8" in refusal("eval", "-m", small, "--text", photo)
    assert "two tokens" in refusal("eval", "-m", small, "--text", tmp_path / "empty")
    assert "holds 4,096" in refusal("eval", "-m", small, "--text", text, "--max-tokens", "8K", status=3)
    assert "--kv-cache exact" in refusal("eval", "-m", small, "--text", text, "--kv-cache", "k5v4")
