import pytest
import torch

from quantized.formats.matrix import packed
from quantized.formats.nvfp4 import NVFP4


def test_packing_gives_the_values_that_compressed_tensors_gives(monkeypatch):
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    monkeypatch.setattr("quantized.formats.nvfp4.PACK_TILE_VALUES", 1000)
    weight = 0.02 * torch.randn(40, 96, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 0, 40)[:, None]
    arguments, groups = preset_name_to_scheme("NVFP4", ["Linear"]).weights, weight.unflatten(1, (-1, 16))
    divisor = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, divisor)
    expected = fake_quantize(weight, scales, zeros, arguments, global_scale=divisor)
    torch.testing.assert_close(packed(NVFP4(), weight).expand(), expected, rtol=1e-5, atol=0)


def test_ties_round_to_the_even_code():
    weight = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6] * 2]) * torch.tensor([1] * 8 + [-1] * 8)
    nearest = [0, 1, 1, 2, 2, 4, 4, 6]
    assert packed(NVFP4(), weight).expand()[0].tolist() == nearest + [-value for value in nearest]


def test_zeros_pack_to_zeros():
    assert packed(NVFP4(), torch.zeros(3, 32)).expand().eq(0).all()


def test_infinite_weights_are_refused():
    with pytest.raises(ValueError, match="not finite"):
        packed(NVFP4(), torch.full((1, 16), torch.inf))
