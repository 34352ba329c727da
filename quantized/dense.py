"""Unquantized weights."""

from dataclasses import dataclass

from torch import Tensor

from quantized.matrix import FLOATS, Stored


@dataclass(frozen=True)
class Dense:
    weight: Tensor  # [rows, columns]

    @staticmethod
    def storage(rows: int, columns: int) -> dict[str, Stored]:
        return {"weight": Stored(FLOATS, (rows, columns))}

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[0], self.weight.shape[1]

    def expand(self, rows: slice) -> Tensor:
        return self.weight[rows].float()
