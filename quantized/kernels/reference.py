"""The plain PyTorch product: the specification of every fast kernel, and its fallback."""

from collections.abc import Callable

import torch
from torch import Tensor

from quantized.formats.matrix import Matrix, row_tiles

Matmul = Callable[[Tensor, Matrix], Tensor]

TILE_VALUES = 1 << 20
WORKSPACE_BYTES = 16 * TILE_VALUES  # a float32 tile, and what it was made from or is converted to


def matmul(x: Tensor, matrix: Matrix) -> Tensor:
    """x [tokens, columns] times the transposed matrix, in x's dtype. Only a tile is ever expanded."""
    out = x.new_empty(len(x), matrix.shape[0])
    matmul_into(x, matrix, out)
    return out


def matmul_into(x: Tensor, matrix: Matrix, out: Tensor) -> None:
    for tile in row_tiles(*matrix.shape, TILE_VALUES):
        torch.mm(x, matrix.expand(tile).to(x.dtype).T, out=out[:, tile])
