"""llama.cpp's block formats. A matrix is one tensor of bytes, in which each block has its scales beside its codes."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from quantized.formats.decoding import Decoded, Lanes, Reader, signed_bytes
from quantized.formats.matrix import Format, Matrix, Stored, multiple

W, HALF = "weight", torch.float16


@dataclass(frozen=True)
class Ggml(Format):
    number: ClassVar[int]  # in a GGUF file
    block_columns: ClassVar[int] = 256
    block_bytes: ClassVar[int]
    halves: ClassVar[tuple[int, ...]] = (0,)  # where a block's float16 fields are

    def storage(self, rows: int, columns: int) -> dict[str, Stored]:
        blocks = multiple(columns, self.block_columns, type(self).__name__)
        return {W: Stored(torch.uint8, (rows, blocks * self.block_bytes))}

    def tame(self, matrix: Matrix, generator: torch.Generator) -> None:
        for at in self.halves:
            fields = matrix.tensors[W].view(HALF).view(-1, self.block_bytes // 2)[:, at // 2]
            fields.uniform_(1e-3, 2e-3, generator=generator)


def _bits(read: Reader, at: np.ndarray, shift: np.ndarray, mask: int) -> list[Lanes]:
    """A field of each of 16 successive bytes."""
    return [read.fields(word, shift, mask) for word in read.words(W, at, 4)]


class Q8_0(Ggml):
    number, block_columns, block_bytes = 8, 32, 34

    def decode(self, read: Reader) -> Decoded:
        block, half = 34 * (read.group // 2), read.group % 2
        return Decoded(signed_bytes(read, W, block + 2 + 16 * half), range(-128, 128), read.real(W, block, HALF))


class Q4_0(Ggml):
    number, block_columns, block_bytes = 2, 32, 18

    def decode(self, read: Reader) -> Decoded:
        block, half = 18 * (read.group // 2), read.group % 2
        return Decoded(_bits(read, block + 2, 4 * half, 15), range(-8, 8), read.real(W, block, HALF))


class Q4_K(Ggml):
    """Eight runs of 32 columns, each with a 6-bit scale and a 6-bit offset."""

    number, block_bytes, halves = 12, 144, (0, 2)

    def decode(self, read: Reader) -> Decoded:
        codes, (scale, offset) = self._nibbles(read, 16), read.by_pairs(self._scale_and_offset)
        return Decoded(codes, range(16), scale, offset)

    def _nibbles(self, read: Reader, start: int) -> list[Lanes]:
        g = read.group
        return _bits(read, start + 32 * (g // 4) + 16 * (g % 2), 4 * (g // 2 % 2), 15)

    def _scale_and_offset(self, read: Reader) -> tuple[Lanes, Lanes]:
        """The first four runs' have a byte each. The others' have a nibble, and the two bits that those bytes spare."""
        run, late = read.group // 2 % 4, read.group // 8
        *own, nibbles = read.words(W, 0 * run + 4, 3)

        def field(number: int) -> Lanes:
            six_bits = own[number] >> 8 * run + 2 * late & 63 - 15 * late | nibbles >> 8 * run + 4 * number & 15 * late
            return read.to_float(six_bits) * read.real(W, 0 * run + 2 * number, HALF)

        return field(0), field(1)


class Q5_K(Q4_K):
    number, block_bytes = 13, 176

    def decode(self, read: Reader) -> Decoded:
        lows, fifths = self._nibbles(read, 48), _bits(read, 16 + 16 * (read.group % 2), read.group // 2, 1)
        codes = [low | high << 4 for low, high in zip(lows, fifths, strict=True)]
        scale, offset = read.by_pairs(self._scale_and_offset)
        return Decoded(codes, range(32), scale, offset)


class Q6_K(Ggml):
    number, block_bytes, halves = 14, 210, (208,)

    def decode(self, read: Reader) -> Decoded:
        half, g = read.group // 8, read.group % 8
        lows = _bits(read, 64 * half + 16 * (g % 4), 4 * (g // 4), 15)
        highs = _bits(read, 128 + 32 * half + 16 * (g % 2), 2 * (g // 2), 3)
        scale = read.to_float((read.byte(W, 192 + read.group) ^ 128) - 128) * read.real(W, 0 * g + 208, HALF)
        return Decoded([low | high << 4 for low, high in zip(lows, highs, strict=True)], range(-32, 32), scale)


class IQ4_XS(Ggml):
    number, block_bytes = 23, 136
    levels = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

    def decode(self, read: Reader) -> Decoded:
        run = read.group // 2
        low, high = read.byte(W, 4 + run // 2) >> 4 * (run % 2) & 15, read.byte(W, 2 + run // 4) >> 2 * (run % 4) & 3
        scale = read.to_float((low | high << 4) - 32) * read.real(W, 0 * run, HALF)
        return Decoded(_bits(read, 8 + 16 * run, 4 * (read.group % 2), 15), self.levels, scale)


FORMATS = {kind.number: kind() for kind in (Q4_0, Q8_0, Q4_K, Q5_K, Q6_K, IQ4_XS)}
