"""Unquantized weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantized.formats.decoding import GROUP, GROUP_WORDS, Decoded, Reader
from quantized.formats.matrix import Format, Matrix, Stored


@dataclass(frozen=True)
class Dense(Format):
    dtype: torch.dtype = torch.bfloat16

    def storage(self, rows: int, columns: int) -> dict[str, Stored]:
        return {"weight": Stored(self.dtype, (rows, columns))}

    def decode(self, read: Reader) -> Decoded:
        """For a GPU whose activations have another dtype. A CPU has a simpler kernel for these."""
        return Decoded(read.words("weight", 2 * GROUP * read.group, 2 * GROUP_WORDS), self.dtype)

    def decodes(self, columns: int) -> bool:
        return self.dtype.itemsize == 2 and super().decodes(columns)

    def expand(self, matrix: Matrix, rows: slice) -> Tensor:
        return matrix.tensors["weight"][rows].float()
