"""What all of ggml's formats share."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from quantized.formats.decoding import GROUP_WORDS, Lanes, Reader
from quantized.formats.matrix import Format, Matrix, Stored, multiple

WEIGHT = "weight"
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Ggml(Format):
    number: ClassVar[int]  # in a GGUF file
    block_columns: ClassVar[int] = 256
    block_bytes: ClassVar[int]
    float16_addresses: ClassVar[tuple[int, ...]] = (0,)  # within a block

    def storage(self, rows: int, columns: int) -> dict[str, Stored]:
        blocks = multiple(columns, self.block_columns, type(self).__name__)
        return {WEIGHT: Stored(torch.uint8, (rows, blocks * self.block_bytes))}

    def randomize_floats(self, matrix: Matrix, generator: torch.Generator) -> None:
        blocks = matrix.tensors[WEIGHT].view(torch.float16).view(-1, self.block_bytes // 2)
        for address in self.float16_addresses:
            blocks[:, address // 2].uniform_(1e-3, 2e-3, generator=generator)


def bit_fields(read: Reader, at: np.ndarray, shift: np.ndarray, mask: int) -> list[Lanes]:
    """A field of each of 16 successive bytes."""
    return [read.fields(word, shift, mask) for word in read.words(WEIGHT, at, GROUP_WORDS)]


def shared_float16(read: Reader, address: int) -> Lanes:
    """A field that is the same for every group of a 256-column block."""
    return read.real(WEIGHT, np.full_like(read.group, address), torch.float16)


def word_at(read: Reader, at: np.ndarray) -> Lanes:
    (word,) = read.words(WEIGHT, at, 1)
    return word


def join_bits(low_bits: list[Lanes], high_bits: list[Lanes], low_count: int = 4) -> list[Lanes]:
    return [low | (high << low_count) for low, high in zip(low_bits, high_bits, strict=True)]
