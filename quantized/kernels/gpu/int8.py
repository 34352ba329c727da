"""int8 weights times 16- or 32-bit activations. Even bfloat16 holds every int8 exactly."""

import triton
import triton.language as tl
from torch import Tensor

from quantized.int8 import Int8

LAUNCH = {"TILE_ROWS": 64, "TILE_COLUMNS": 64, "TILE_TOKENS": 16, "num_warps": 4}


@triton.jit(do_not_specialize=["tokens"])
def product(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, out: tl.tensor, rows: int, tokens: int,
    COLUMNS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, TILE_TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Tensor cores even for one token: at a byte a weight, memory is the limit and the padding is free."""
    token = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    row = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    clamped = tl.minimum(row, rows - 1)
    starts = codes + clamped.to(tl.int64) * COLUMNS  # a large head passes 2^31 bytes
    sums = tl.zeros((TILE_ROWS, TILE_TOKENS), tl.float32)
    for first in range(0, COLUMNS, TILE_COLUMNS):
        column = first + tl.arange(0, TILE_COLUMNS)
        values = tl.load(starts[:, None] + column[None, :], mask=column[None, :] < COLUMNS, other=0)
        inside = (column[:, None] < COLUMNS) & (token[None, :] < tokens)
        inputs = tl.load(x + token[None, :] * COLUMNS + column[:, None], mask=inside, other=0)
        sums = tl.dot(values.to(inputs.dtype), inputs, sums, input_precision="ieee")
    inside = (row[:, None] < rows) & (token[None, :] < tokens)
    tl.store(out + token[None, :] * rows + row[:, None], sums * tl.load(scales + clamped)[:, None], mask=inside)


def matmul(x: Tensor, matrix: Int8) -> Tensor:
    tokens, (rows, columns) = len(x), matrix.shape
    out = x.new_empty(tokens, rows)
    grid = triton.cdiv(tokens, LAUNCH["TILE_TOKENS"]), triton.cdiv(rows, LAUNCH["TILE_ROWS"])
    product[grid](x.contiguous(), matrix.weight, matrix.weight_scale, out, rows, tokens, columns, **LAUNCH)
    return out
