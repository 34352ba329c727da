"""E4M3 floats with one scale for the matrix, as ModelOpt writes them, or one for each row, or one for each block."""

from dataclasses import dataclass

import torch

from quantized.formats.decoding import GROUP, GROUP_WORDS, PERIOD, Decoded, Reader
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
        codes = matrix.tensors["weight"].view(torch.uint8)
        codes.bitwise_and_(0xBF)  # Without the exponent's top bit they are below 2, and never NaN.


@dataclass(frozen=True)
class BlockFP8(FP8):
    """Each row has a scale for each run of columns. A checkpoint's scale for a block of rows is repeated for them."""

    run: int = 128

    row_scale = None  # type: ignore[assignment]

    def storage(self, rows: int, columns: int) -> dict[str, Stored]:
        if self.run % GROUP or PERIOD % self.run:
            raise ValueError(f"FP8 needs blocks of 16, 32, 64, 128 or 256 columns, not {self.run}")
        scales = Stored(self.scale_dtype, (rows, -(-columns // self.run)))
        return super().storage(rows, columns) | {"weight_scale": scales}

    def decode(self, read: Reader) -> Decoded:
        decoded = super().decode(read)
        run = read.group * GROUP // self.run
        scale = read.real("weight_scale", run * self.scale_dtype.itemsize, self.scale_dtype)
        return Decoded(decoded.codes, decoded.levels, scale)
