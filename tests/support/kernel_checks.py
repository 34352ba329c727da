"""Kernel comparisons that need a process of their own: python -m tests.support.kernel_checks cpu|interpreter"""

import sys
from unittest import mock

import torch

from glimmer_local.model.attention import Attention, twin_run
from quantized.dense import Dense
from quantized.int8 import Int8
from quantized.kernels import twin
from quantized.kvarn import TILE, Codec
from quantized.matrix import packed
from quantized.nvfp4 import NVFP4

# Rows and columns that leave every kind of remainder in every vector width and tile.
SHAPES = [(1, 16), (37, 48), (50, 576), (26, 1040)]
CODECS = [Codec(5, 4, 128), Codec(8, 8, 64), Codec(6, 4, 64), Codec(4, 2, 64)]


def random_nvfp4(rows, columns, device="cpu"):
    generator = torch.Generator().manual_seed(columns)
    codes = torch.randint(0, 256, (rows, columns // 2), dtype=torch.uint8, generator=generator)
    scales = torch.randint(90, 127, (rows, columns // 16), dtype=torch.uint8, generator=generator)
    return NVFP4(codes.to(device), scales.view(torch.float8_e4m3fn).to(device), torch.tensor([1234.5], device=device))


def every_value(device="cpu"):
    """Each of the 16 codes under each of the 127 scales, subnormal ones included."""
    codes = torch.tensor([[0x10 + 0x22 * pair for pair in range(8)]] * 127, dtype=torch.uint8, device=device)
    scales = torch.arange(127, dtype=torch.uint8, device=device)[:, None]
    return NVFP4(codes, scales.view(torch.float8_e4m3fn), torch.ones(1, device=device))


def assert_close(matmul, x, matrix, tolerance):
    expected = twin.matmul(x.float(), matrix)
    error = (matmul(x, matrix).float() - expected).norm() / (x.float().norm() * matrix.expand(slice(None)).norm())
    error *= x.shape[1] ** 0.5  # relative to a typical output, since a single one may happen to be near zero
    assert error < tolerance, (matmul, x.shape, x.dtype, matrix.shape, float(error))


def check_tile_attention(attend, device, dtype, tolerance, codecs=CODECS):
    """Lengths that end inside, at and just past a tile, so that some queries see nothing of the last."""
    twin = Attention(twin_run).packed
    for codec in codecs:
        k, v = torch.randn(2, 2, 5 * TILE, codec.size, device=device) * (0.2 + torch.rand(5 * TILE, 1, device=device))
        codec.seal(k, v + 0.5, records := torch.empty(2, 5, codec.record_bytes, dtype=torch.uint8, device=device))
        for group, rows, keys in [(16, 1, 1), (3, 1, 4 * TILE), (16, 16, 3 * TILE + 2), (3, 5, 5 * TILE - 9)]:
            q = (3 * torch.randn(rows, 2, group, codec.size, device=device)).to(dtype).permute(1, 2, 0, 3)
            pairs = zip(attend(q, records, keys, codec), twin(q.float(), records, keys, codec), strict=True)
            for found, expected in pairs:
                assert (found - expected).norm() < tolerance * expected.norm(), (codec, group, rows, keys)


def check_cpu(codecs=CODECS):
    from quantized.kernels.cpu import dense, int8, kvarn, nvfp4, vectors

    for rows, columns in SHAPES:
        for tokens in (1, 2, 5, 16):
            x = torch.randn(tokens, columns)
            assert_close(nvfp4.matmul, x, random_nvfp4(rows, columns), 1.5e-2)
            assert_close(nvfp4.careful_matmul, x, random_nvfp4(rows, columns), 2e-4)
            assert_close(dense.careful_matmul, x[:, 3:], Dense(torch.randn(rows, columns - 3).bfloat16()), 1e-5)
            assert_close(int8.matmul, x[:, 3:], packed(Int8, torch.randn(rows, columns - 3)), 1e-5)
    for matmul in (nvfp4.matmul, nvfp4.careful_matmul):
        torch.testing.assert_close(
            matmul(torch.eye(16), every_value()).T, every_value().expand(slice(None)), rtol=1e-6, atol=0
        )
    check_tile_attention(kvarn.attend, "cpu", torch.float32, 2e-5, codecs)
    return vectors.instruction_set().name


def check_triton(device, tolerances, shapes=SHAPES):
    from quantized.kernels.gpu import int8, kvarn, nvfp4

    for dtype, tolerance in tolerances.items():
        for rows, columns in shapes:
            for tokens in (1, 2, 16, 17, 64, 65):
                x = (torch.randn(tokens, columns, device=device) / 64).to(dtype)
                assert_close(nvfp4.matmul, x, random_nvfp4(rows, columns, device), tolerance)
                assert_close(int8.matmul, x, packed(Int8, torch.randn(rows, columns, device=device)), tolerance)
        values, identity = every_value(device), torch.eye(16, dtype=dtype, device=device)
        expected = values.expand(slice(None)).T.to(dtype)
        assert torch.equal(nvfp4.matmul(identity, values), expected)
        assert torch.equal(nvfp4.matmul(identity.repeat(5, 1), values), expected.repeat(5, 1))
        assert all(torch.equal(nvfp4.matmul(identity[[n]], values), expected[[n]]) for n in (3, 9, 15))
        with mock.patch.object(kvarn, "split_count", return_value=2):  # so that a program takes several tiles
            check_tile_attention(kvarn.attend, device, dtype, 3e-3)
    return "matched"


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1] == "cpu":
        print(check_cpu(CODECS[:1]))
    else:  # the interpreter's bfloat16 arithmetic is wrong, so that dtype is only compiled
        from quantized.kernels.gpu import nvfp4

        nvfp4.TILE_VALUES = 16 * 576  # several tiles
        print(check_triton("cpu", {torch.float32: 1e-5, torch.float16: 2e-3}))
