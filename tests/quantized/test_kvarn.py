import numpy as np
import pytest
import torch

from quantized.kvarn import TILE, Codec, hadamard


def round_trip(codec, k, v):
    records = torch.empty(len(k), k.shape[1] // TILE, codec.record_bytes, dtype=torch.uint8)
    codec.seal(k, v, records)
    return codec.expand(records, slice(0, k.shape[1]), torch.float32)


def as_published(x, bits):
    """The method step by step, with no shortcuts."""

    def balanced(u, w):
        return x / np.exp(u[:, None] + w)

    def unevenness(u, w):
        return sum((sd := balanced(u, w).std(axis, ddof=1)).max() / max(sd.min(), 1e-8) for axis in (0, 1))

    states = [(u := np.zeros(x.shape[0]), w := np.zeros(x.shape[1]))]
    for _ in range(4):
        w = (w + np.log(balanced(u, w).std(0, ddof=1).clip(1e-3, 1e3))).clip(-0.3, 10)
        u = (u + np.log(balanced(u, w).std(1, ddof=1).clip(1e-3, 1e3))).clip(-0.3, 10)
        states.append((u, w))
    u, w = min(reversed(states), key=lambda state: unevenness(*state))
    y, r = balanced(u, w), np.exp(u)[:, None]
    low = y.min(1, keepdims=True)
    step = (y.max(1, keepdims=True) - low) / (2**bits - 1)
    return (((y - low) / step).round() * (r * step).astype("f2") + (r * low).astype("f2")) * np.exp(w).astype("f2")


@pytest.mark.parametrize("codec", [Codec(5, 4, 128), Codec(6, 2, 64), Codec(8, 8, 128)], ids=str)
def test_the_codec_follows_the_published_method(codec):
    torch.manual_seed(0)
    k, v = torch.randn(2, 1, TILE, codec.size) * (4 * torch.rand(TILE, 1)) * (3 * torch.rand(codec.size)) + 0.3
    expected = (
        as_published(k[0].T.double().numpy(), codec.key_bits).T,
        as_published(v[0].double().numpy(), codec.value_bits),
    )
    for found, wanted in zip(round_trip(codec, k, v), expected, strict=True):
        assert np.isclose(found[0].numpy(), wanted, rtol=2e-3, atol=2e-3).mean() > 0.99  # a tie may fall either way


@pytest.mark.parametrize(("bits", "error"), [(8, 0.0059), (5, 0.048), (4, 0.099), (2, 0.50)])
def test_the_error_on_gaussian_tiles_is_the_known_one(bits, error):
    k = torch.randn(2, 4 * TILE, 128, generator=torch.Generator().manual_seed(0))
    assert float((round_trip(Codec(bits, 4, 128), k, k)[0] - k).square().mean().sqrt()) == pytest.approx(
        error, rel=0.03
    )


@pytest.mark.parametrize("row", [torch.zeros(64), torch.full((64,), 3.0), torch.linspace(-3e4, 3e4, 64)])
def test_a_tile_of_one_repeated_token_survives(row):
    tile = row.expand(1, TILE, 64)
    for found in round_trip(Codec(5, 4, 64), tile, tile):
        assert (found - tile).abs().max() <= 0.1 * row.abs().max()


def test_the_record_size_and_the_rotation():
    assert Codec(5, 4, 128).record_bytes == 19_968
    signs = [[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]
    assert (8 * hadamard(64, "cpu")).tolist() == signs
