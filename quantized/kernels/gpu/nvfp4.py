"""NVFP4 times 16- or 32-bit activations, read straight from the checkpoint's layout.

Ampere has neither FP4 nor FP8 conversions, so both are decoded by moving bits into a float16's places:
    E2M1: sign to bit 15 and the other three to bits 9 to 11 gives the value times 2^-14
    E4M3: the byte shifted left by 7 gives the value times 2^-8
Subnormals come out right in both. The powers of two are exact and are undone with the global scale.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantized.kernels.gpu import TILE_VALUES
from quantized.matrix import row_tiles
from quantized.nvfp4 import NVFP4

FUSED_TOKENS = 64  # beyond this the tensor cores are the limit, and cuBLAS on expanded tiles feeds them better

# Chosen from the compiler's output for sm_86: no spills, and 5.5 instructions a weight for one token.
ONE_TOKEN = {"TILE_ROWS": 8, "TILE_GROUPS": 32, "num_warps": 1}
FEW_TOKENS = {
    16: {"TILE_ROWS": 32, "TILE_GROUPS": 8, "TILE_TOKENS": 16, "num_warps": 2},
    FUSED_TOKENS: {"TILE_ROWS": 64, "TILE_GROUPS": 4, "TILE_TOKENS": FUSED_TOKENS, "num_warps": 4},
}
EXPAND = {"TILE_ROWS": 8, "TILE_GROUPS": 32, "num_warps": 4}


@triton.jit
def _e2m1(word: tl.tensor, j: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Columns j and j + 4 of the eight in a 32-bit word, times 2^-14. They lie 16 bits apart and move together."""
    nibbles = (word << (12 - 4 * j)) & 0xF000F000
    bits = (nibbles | (nibbles >> 3)) & 0x8E008E00
    return bits.to(tl.uint16).to(tl.float16, bitcast=True), (bits >> 16).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _e4m3(scales: tl.tensor) -> tl.tensor:
    return (scales.to(tl.uint16) << 7).to(tl.float16, bitcast=True)


@triton.jit
def _load_groups(
    codes: tl.tensor, scales: tl.tensor, row: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each group's two words and its scale, as [rows, groups]. Past the end of a row, the scale is zero."""
    # Left alone, the compiler gives a thread 16 groups of one row, to load their scales at once. With two groups
    # (16 bytes of codes) of several rows, a warp's loads coalesce and each activation serves all of those rows.
    at = tl.max_contiguous(row[:, None] * GROUPS + group[None, :], [1, 2])
    inside = group[None, :] < GROUPS
    words = tl.load(codes + at, mask=inside, other=0).to(tl.uint64, bitcast=True)
    return words.to(tl.uint32), (words >> 32).to(tl.uint32), _e4m3(tl.load(scales + at, mask=inside, other=0))


@triton.jit
def _pair_dot(word: tl.tensor, j: tl.constexpr, x: tl.tensor, sums: tl.tensor) -> tl.tensor:
    low, high = _e2m1(word, j)
    x_low, x_high = x.split()
    return (
        sums + low.to(tl.float32) * x_low.to(tl.float32)[None, :] + high.to(tl.float32) * x_high.to(tl.float32)[None, :]
    )


@triton.jit
def _word_dot(word: tl.tensor, x: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Add each word's dot product with its eight activations, x [groups, 2, 2, 2]."""
    even, odd = x.split()
    x0, x2 = even.split()
    x1, x3 = odd.split()
    return _pair_dot(word, 3, x3, _pair_dot(word, 2, x2, _pair_dot(word, 1, x1, _pair_dot(word, 0, x0, sums))))


@triton.jit
def one_token(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, divisor: tl.tensor, out: tl.tensor, rows: int,
    GROUPS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply-adds in float32, with the reduction across threads left until the row has ended."""
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    sums = tl.zeros((TILE_ROWS, TILE_GROUPS), tl.float32)
    for first in range(0, GROUPS, TILE_GROUPS):
        group = first + tl.arange(0, TILE_GROUPS)
        front, back, scale = _load_groups(codes, scales, tl.minimum(row, rows - 1), group, GROUPS)
        inputs = tl.load(x + 16 * group[:, None] + tl.arange(0, 16)[None, :], mask=group[:, None] < GROUPS, other=0)
        x_front, x_back = inputs.reshape(TILE_GROUPS, 2, 2, 2, 2).permute(0, 2, 3, 4, 1).split()
        sums += _word_dot(back, x_back, _word_dot(front, x_front, tl.zeros_like(sums))) * scale.to(tl.float32)
    tl.store(out + row, tl.sum(sums, 1) * (2.0**22 / tl.load(divisor)), mask=row < rows)


@triton.jit
def _word_values(word: tl.tensor) -> tl.tensor:
    """[rows, groups, 2, 2, 2]: a word's eight columns in order, times 2^-14."""
    c0, c4 = _e2m1(word, 0)
    c1, c5 = _e2m1(word, 1)
    c2, c6 = _e2m1(word, 2)
    c3, c7 = _e2m1(word, 3)
    return tl.join(tl.join(tl.join(c0, c4), tl.join(c2, c6)), tl.join(tl.join(c1, c5), tl.join(c3, c7)))


@triton.jit
def _tile_values(
    codes: tl.tensor, scales: tl.tensor, row: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr
) -> tl.tensor:
    """Code times scale for [rows, 16 * groups], in float16. It has six significant bits, so it is exact."""
    front, back, scale = _load_groups(codes, scales, row, group, GROUPS)
    values = tl.join(_word_values(front), _word_values(back)).permute(0, 1, 5, 2, 3, 4)
    values = values.reshape(row.shape[0], group.shape[0], 16)
    values = values * tl.full((), 2**14, tl.float16) * (scale * tl.full((), 2**8, tl.float16))[:, :, None]
    return values.reshape(row.shape[0], 16 * group.shape[0])


@triton.jit(do_not_specialize=["tokens"])
def few_tokens(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, divisor: tl.tensor, out: tl.tensor, rows: int, tokens: int,
    GROUPS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_GROUPS: tl.constexpr, TILE_TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Tensor-core products with each weight decoded once for all of the tokens."""
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    token = tl.arange(0, TILE_TOKENS)
    sums = tl.zeros((TILE_ROWS, TILE_TOKENS), tl.float32)
    for first in range(0, GROUPS, TILE_GROUPS):
        values = _tile_values(codes, scales, tl.minimum(row, rows - 1), first + tl.arange(0, TILE_GROUPS), GROUPS)
        column = 16 * first + tl.arange(0, 16 * TILE_GROUPS)
        inside = (column[:, None] < 16 * GROUPS) & (token[None, :] < tokens)
        inputs = tl.load(x + token[None, :] * (16 * GROUPS) + column[:, None], mask=inside, other=0)
        sums = tl.dot(values.to(inputs.dtype), inputs, sums, input_precision="ieee")
    inside = (row[:, None] < rows) & (token[None, :] < tokens)
    tl.store(out + token[None, :] * rows + row[:, None], sums / tl.load(divisor), mask=inside)


@triton.jit
def expand(
    codes: tl.tensor, scales: tl.tensor, out: tl.tensor, rows: int,
    GROUPS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """Code times scale, without the divisor: that way even bfloat16 holds it exactly."""
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    first = tl.program_id(1) * TILE_GROUPS
    values = _tile_values(codes, scales, tl.minimum(row, rows - 1), first + tl.arange(0, TILE_GROUPS), GROUPS)
    column = 16 * first + tl.arange(0, 16 * TILE_GROUPS)
    inside = (row[:, None] < rows) & (column[None, :] < 16 * GROUPS)
    tl.store(out + row[:, None] * (16 * GROUPS) + column[None, :], values, mask=inside)


def matmul(x: Tensor, matrix: NVFP4) -> Tensor:
    x = x.contiguous()
    tokens, (rows, columns) = len(x), matrix.shape
    codes, scales = matrix.weight_packed.view(torch.int64), matrix.weight_scale.view(torch.uint8)
    divisor, groups = matrix.weight_global_scale, scales.shape[1]
    out = x.new_empty(tokens, rows)
    if tokens == 1:
        grid = (triton.cdiv(rows, ONE_TOKEN["TILE_ROWS"]),)
        one_token[grid](x, codes, scales, divisor, out, rows, groups, **ONE_TOKEN)
    elif tokens <= FUSED_TOKENS:
        launch = FEW_TOKENS[min(width for width in FEW_TOKENS if width >= tokens)]
        grid = (triton.cdiv(rows, launch["TILE_ROWS"]),)
        few_tokens[grid](x, codes, scales, divisor, out, rows, tokens, groups, **launch)
    else:
        tiles = list(row_tiles(rows, columns, TILE_VALUES))
        values = x.new_empty(tiles[0].stop, columns)
        for tile in tiles:
            height = tile.stop - tile.start
            tiled = (triton.cdiv(height, EXPAND["TILE_ROWS"]), triton.cdiv(groups, EXPAND["TILE_GROUPS"]))
            expand[tiled](codes[tile], scales[tile], values, height, groups, **EXPAND)
            torch.mm(x, values[:height].T, out=out[:, tile])
        out /= divisor
    return out
