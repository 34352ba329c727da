import pytest
import torch

from glimmer_local import load
from quantized.kernels.cpu import nvfp4, vectors
from quantized.kernels.verify import KernelWarning
from tests.support.commands import ask, script
from tests.support.kernel_checks import check_cpu, random_nvfp4


def test_they_match_the_twin():
    torch.manual_seed(0)
    assert check_cpu() == vectors.instruction_set().name


@pytest.mark.parametrize(("features", "chosen"), [("", "portable"), ("+avx2,+fma,+f16c", "avx2")])
def test_a_lesser_cpu_gets_a_kernel_that_it_can_run(features, chosen):
    if features and "avx2" not in vectors.target_features():
        pytest.skip("needs AVX2")
    output = script("tests.support.kernel_checks", "cpu", NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features)
    assert output.strip() == chosen


def test_a_token_gets_the_same_result_alone_as_in_a_batch():
    x, matrix = torch.randn(7, 576), random_nvfp4(50, 576)
    assert torch.equal(nvfp4.matmul(x, matrix), torch.cat([nvfp4.matmul(row[None], matrix) for row in x]))


def test_zeros_stay_zero_and_a_nan_is_not_rounded_away():
    x = torch.zeros(2, 64)
    x[1, 20] = torch.nan
    out = nvfp4.matmul(x, random_nvfp4(5, 64))
    assert out[0].eq(0).all()
    assert out[1].isnan().all()


@pytest.mark.parametrize("broken", [lambda *_, **__: 1 / 0, lambda x, matrix, **_: x.new_ones(len(x), matrix.shape[0])])
def test_a_broken_kernel_is_replaced_by_its_twin_with_one_warning(small, monkeypatch, broken):
    def first_logprobs(**options):
        with load(small, **options) as model:
            return model.chat(ask("Hello"), max_tokens=1, logprobs=1).logprobs[0][0]

    expected = first_logprobs(dtype="float32")
    monkeypatch.setattr(nvfp4, "matmul", broken)
    with pytest.warns(KernelWarning, match="cpu.nvfp4") as caught:
        assert first_logprobs() == pytest.approx(expected, abs=0.02)
    assert len(caught) == 1
