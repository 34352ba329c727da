"""Signed bytes with one scale for each row: half the size of a 16-bit head, at an error near 1%."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantized.formats.decoding import GROUP, Decoded, Reader, signed_bytes
from quantized.formats.matrix import PACK_TILE_VALUES, Format, Matrix, Rows, Stored, finite, row_tiles


@dataclass(frozen=True)
class Int8(Format):
    row_scale = "weight_scale"

    def storage(self, rows: int, columns: int) -> dict[str, Stored]:
        return {"weight": Stored(torch.int8, (rows, columns)), "weight_scale": Stored(torch.float32, (rows,))}

    def decode(self, read: Reader) -> Decoded:
        return Decoded(signed_bytes(read, "weight", GROUP * read.group), range(-128, 128))

    def expand(self, matrix: Matrix, rows: slice) -> Tensor:
        return matrix.tensors["weight"][rows].float().mul_(matrix.tensors["weight_scale"][rows, None])

    def pack(self, matrix: Matrix, read: Rows, search: bool = False, largest: float | None = None) -> None:
        codes = matrix.tensors["weight"]
        scales = matrix.tensors["weight_scale"]
        for tile in row_tiles(*matrix.shape, PACK_TILE_VALUES):
            values = read(tile).to(codes.device).float()
            scales[tile] = values.abs().amax(1).div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
            codes[tile] = (values / scales[tile, None]).round_()
        finite(scales)
