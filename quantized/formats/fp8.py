"""E4M3 floats with one scale for the matrix, as ModelOpt writes them, or one for each row."""

from dataclasses import dataclass

import torch

from quantized.formats.decoding import GROUP, GROUP_WORDS, Decoded, Reader
from quantized.formats.matrix import Format, Matrix, Stored, multiple


@dataclass(frozen=True)
class FP8(Format):
    scale_dtype: torch.dtype = torch.float32
    per_row: bool = False

    row_scale = "weight_scale"

    def storage(self, rows: int, columns: int) -> dict[str, Stored]:
        multiple(columns, GROUP, "FP8")
        return {
            "weight": Stored(torch.float8_e4m3fn, (rows, columns)),
            "weight_scale": Stored(self.scale_dtype, (rows, 1) if self.per_row else (1,)),
        }

    def decode(self, read: Reader) -> Decoded:
        return Decoded(read.words("weight", GROUP * read.group, GROUP_WORDS), torch.float8_e4m3fn)

    def randomize_floats(self, matrix: Matrix, generator: torch.Generator) -> None:
        matrix.tensors["weight"].view(torch.uint8).bitwise_and_(
            0xBF
        )  # without the exponent's top bit: below 2, and no NaN
