"""Signed bytes with one scale for each row: half the size of a 16-bit head, at an error near 1%."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from quantized.matrix import PACK_TILE_VALUES, Stored, row_tiles


@dataclass(frozen=True)
class Int8:
    weight: Tensor  # int8 [rows, columns]
    weight_scale: Tensor  # float32 [rows]

    @staticmethod
    def storage(rows: int, columns: int) -> dict[str, Stored]:
        return {"weight": Stored((torch.int8,), (rows, columns)), "weight_scale": Stored((torch.float32,), (rows,))}

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1]

    def expand(self, rows: slice) -> Tensor:
        return self.weight[rows].float().mul_(self.weight_scale[rows, None])

    def pack(self, read: Callable[[slice], Tensor]) -> None:
        for tile in row_tiles(*self.shape, PACK_TILE_VALUES):
            values = read(tile).to(self.weight.device).float()
            scales = values.abs().amax(1).div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
            self.weight[tile], self.weight_scale[tile] = (values / scales[:, None]).round_(), scales
        if not self.weight_scale.isfinite().all():
            raise ValueError("it holds values that are not finite")
