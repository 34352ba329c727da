"""INT4 as compressed-tensors packs it: eight codes to an int32, the first lowest; a scale for each run."""

from dataclasses import dataclass

import torch

from quantized.formats.decoding import GROUP, NIBBLES, PAIRED, PERIOD, Decoded, Reader, paired_codes
from quantized.formats.matrix import Format, Matrix, Stored, multiple


@dataclass(frozen=True)
class Int4(Format):
    run: int | None = 128  # columns that share a scale; None for a whole row
    scale_dtype: torch.dtype = torch.bfloat16

    @property
    def row_scale(self) -> str | None:  # type: ignore[override]
        return None if self.run else "weight_scale"

    def storage(self, rows: int, columns: int) -> dict[str, Stored]:
        if self.run and (self.run % GROUP or PERIOD % self.run):
            raise ValueError(f"INT4 needs a group size of 16, 32, 64, 128 or 256, not {self.run}")
        runs = multiple(columns, self.run or GROUP, "INT4")
        return {
            "weight_packed": Stored(torch.int32, (rows, columns // 8)),
            "weight_scale": Stored(self.scale_dtype, (rows, runs if self.run else 1)),
        }

    def decode(self, read: Reader) -> Decoded:
        codes = [word & NIBBLES for word in paired_codes(read, "weight_packed")]
        scale = None
        if self.run:
            run = read.group * GROUP // self.run
            scale = read.real("weight_scale", run * self.scale_dtype.itemsize, self.scale_dtype)
        return Decoded(codes, range(-8, 8), scale, order=PAIRED)


@dataclass(frozen=True)
class AsymmetricInt4(Int4):
    """Each run has a zero point too, which is the code that stands for zero. It has a byte of its own."""

    run: int = 128

    def storage(self, rows: int, columns: int) -> dict[str, Stored]:
        tensors = super().storage(rows, columns)
        return tensors | {"weight_zero_point": Stored(torch.uint8, tensors["weight_scale"].shape)}

    def decode(self, read: Reader) -> Decoded:
        decoded = super().decode(read)
        assert decoded.scale
        zero_point = read.byte("weight_zero_point", read.group * GROUP // self.run)
        return Decoded(decoded.codes, range(16), decoded.scale, read.to_float(zero_point) * decoded.scale, PAIRED)

    def randomize_floats(self, matrix: Matrix, generator: torch.Generator) -> None:
        matrix.tensors["weight_zero_point"].bitwise_and_(0xF)
