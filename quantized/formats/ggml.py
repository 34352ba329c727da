"""llama.cpp's block formats. A matrix is one tensor of bytes, in which each block has its scales beside its codes.

Each class's docstring lists a block's fields in order, under ggml's names for them. `d` and `dmin` are float16.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from quantized.formats.decoding import GROUP, GROUP_WORDS, Decoded, Lanes, Reader, signed_bytes
from quantized.formats.matrix import Format, Matrix, Stored, multiple

WEIGHT = "weight"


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


def _bit_fields(read: Reader, at: np.ndarray, shift: np.ndarray, mask: int) -> list[Lanes]:
    """A field of each of 16 successive bytes."""
    return [read.fields(word, shift, mask) for word in read.words(WEIGHT, at, GROUP_WORDS)]


def _shared_float16(read: Reader, address: int) -> Lanes:
    """A field that is the same for every group of a 256-column block."""
    return read.real(WEIGHT, np.full_like(read.group, address), torch.float16)


def _join(low_nibbles: list[Lanes], high_bits: list[Lanes]) -> list[Lanes]:
    return [low | (high << 4) for low, high in zip(low_nibbles, high_bits, strict=True)]


class Q8_0(Ggml):
    """d, qs[32]."""

    number = 8
    block_columns = 32
    block_bytes = 34

    def decode(self, read: Reader) -> Decoded:
        block, half = divmod(read.group, 2)
        start = block * self.block_bytes
        codes = signed_bytes(read, WEIGHT, start + 2 + GROUP * half)
        return Decoded(codes, range(-128, 128), read.real(WEIGHT, start, torch.float16))


class Q4_0(Ggml):
    """d, qs[16]. The low nibbles are the first 16 columns, and the high nibbles the last 16."""

    number = 2
    block_columns = 32
    block_bytes = 18

    def decode(self, read: Reader) -> Decoded:
        block, half = divmod(read.group, 2)
        start = block * self.block_bytes
        codes = _bit_fields(read, start + 2, shift=4 * half, mask=0xF)
        return Decoded(codes, range(-8, 8), read.real(WEIGHT, start, torch.float16))


class Q4_K(Ggml):
    """d, dmin, scales[12], qs[128]. A block is eight runs of 32 columns, each with a 6-bit scale and a 6-bit offset."""

    number = 12
    block_bytes = 144
    float16_addresses = (0, 2)
    SCALES = 4
    QS = 16

    def decode(self, read: Reader) -> Decoded:
        codes = self._nibbles(read)
        scale, offset = read.by_pairs(self._scale_and_offset)
        return Decoded(codes, range(16), scale, offset)

    def _nibbles(self, read: Reader) -> list[Lanes]:
        """Each 32 bytes hold an even run in their low nibbles, and the next run in their high nibbles."""
        run, half = divmod(read.group, 2)
        return _bit_fields(read, self.QS + 32 * (run // 2) + GROUP * half, shift=4 * (run % 2), mask=0xF)

    def _scale_and_offset(self, read: Reader) -> tuple[Lanes, Lanes]:
        """`scales` is three words, and runs i and i + 4 share byte i of each.

        Run i has the low six bits of the first word for its scale, and of the second for its offset. Run i + 4 has the
        two bits that each of those leaves over, above a nibble of the third word.
        """
        is_late, place = divmod(read.group // 2, 4)
        byte_shift = 8 * place
        own_shift = byte_shift + np.where(is_late, 2, 0)
        own_mask = np.where(is_late, 0x30, 0x3F)
        nibble_mask = np.where(is_late, 0xF, 0)
        scales, offsets, nibbles = read.words(WEIGHT, np.full_like(read.group, self.SCALES), 3)

        def six_bits(word: Lanes, nibble_shift: int) -> Lanes:
            own = (word >> own_shift) & own_mask
            nibble = (nibbles >> (byte_shift + nibble_shift)) & nibble_mask
            return read.to_float(own | nibble)

        d, dmin = self.float16_addresses
        scale = six_bits(scales, 0) * _shared_float16(read, d)
        offset = six_bits(offsets, 4) * _shared_float16(read, dmin)
        return scale, offset


class Q5_K(Q4_K):
    """d, dmin, scales[12], qh[32], qs[128]. Bit i of each byte of `qh` is the fifth bit of a code in run i."""

    number = 13
    block_bytes = 176
    QH = 16
    QS = 48

    def decode(self, read: Reader) -> Decoded:
        run, half = divmod(read.group, 2)
        nibbles = self._nibbles(read)
        fifth_bits = _bit_fields(read, self.QH + GROUP * half, shift=run, mask=1)
        codes = _join(nibbles, fifth_bits)
        scale, offset = read.by_pairs(self._scale_and_offset)
        return Decoded(codes, range(32), scale, offset)


class Q6_K(Ggml):
    """ql[128], qh[64], scales[16], d. Each half of a block has half of `ql` and of `qh`. A scale is a signed byte."""

    number = 14
    block_bytes = 210
    QH = 128
    SCALES = 192
    D = 208
    float16_addresses = (D,)

    def decode(self, read: Reader) -> Decoded:
        half, group = divmod(read.group, 8)
        nibbles = _bit_fields(read, 64 * half + GROUP * (group % 4), shift=4 * (group // 4), mask=0xF)
        high_bits = _bit_fields(read, self.QH + 32 * half + GROUP * (group % 2), shift=2 * (group // 2), mask=3)
        signed_scale = (read.byte(WEIGHT, self.SCALES + read.group) ^ 0x80) - 0x80
        scale = read.to_float(signed_scale) * _shared_float16(read, self.D)
        return Decoded(_join(nibbles, high_bits), range(-32, 32), scale)


class IQ4_XS(Ggml):
    """d, scales_h[2], scales_l[4], qs[128]. Each run of 32 columns has a 6-bit scale, and nibbles as in Q4_0."""

    number = 23
    block_bytes = 136
    SCALES_H = 2
    SCALES_L = 4
    QS = 8
    LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

    def decode(self, read: Reader) -> Decoded:
        run, half = divmod(read.group, 2)
        low = (read.byte(WEIGHT, self.SCALES_L + run // 2) >> (4 * (run % 2))) & 0xF
        high = (read.byte(WEIGHT, self.SCALES_H + run // 4) >> (2 * (run % 4))) & 3
        scale = read.to_float((low | (high << 4)) - 32) * _shared_float16(read, 0)
        codes = _bit_fields(read, self.QS + GROUP * run, shift=4 * half, mask=0xF)
        return Decoded(codes, self.LEVELS, scale)


FORMATS = {kind.number: kind() for kind in (Q4_0, Q8_0, Q4_K, Q5_K, Q6_K, IQ4_XS)}
