"""The formats whose blocks have 256 columns, with small integer scales under one float."""

import numpy as np

from quantized.formats.decoding import GROUP, Decoded, Lanes, Reader
from quantized.formats.ggml.blocks import IQ4_LEVELS, WEIGHT, Ggml, bit_fields, join_bits, shared_float16


def _two_bit_codes(read: Reader, start: int) -> list[Lanes]:
    """Each half of a block has 32 bytes, and each of its runs of 32 columns has two bits of every byte."""
    half, group = divmod(read.group, 8)
    return bit_fields(read, start + 32 * half + GROUP * (group % 2), shift=2 * (group // 2), mask=3)


class Q2_K(Ggml):
    """scales[16], qs[64], d, dmin. A group's byte has its scale in the low nibble, and its offset in the high one."""

    number = 10
    block_bytes = 84
    QS = 16
    float16_addresses = (80, 82)

    def decode(self, read: Reader) -> Decoded:
        codes = _two_bit_codes(read, self.QS)
        nibbles = read.byte(WEIGHT, read.group)
        d, dmin = self.float16_addresses
        scale = read.to_float(nibbles & 0xF) * shared_float16(read, d)
        offset = read.to_float(nibbles >> 4) * shared_float16(read, dmin)
        return Decoded(codes, range(4), scale, offset)


class Q3_K(Ggml):
    """hmask[32], qs[64], scales[12], d. Bit i of each byte of `hmask` is the third bit of a code in run i.

    A scale has six bits: a nibble from the first eight bytes of `scales`, below two bits from the last four.
    """

    number = 11
    block_bytes = 110
    QS = 32
    SCALES = 96
    D = 108
    float16_addresses = (D,)

    def decode(self, read: Reader) -> Decoded:
        group = read.group
        low_bits = _two_bit_codes(read, self.QS)
        third_bits = bit_fields(read, GROUP * (group % 2), shift=group // 2, mask=1)
        low = (read.byte(WEIGHT, self.SCALES + group % 8) >> (4 * (group // 8))) & 0xF
        high = (read.byte(WEIGHT, self.SCALES + 8 + group % 4) >> (2 * (group // 4))) & 3
        scale = read.to_float((low | (high << 4)) - 32) * shared_float16(read, self.D)
        return Decoded(join_bits(low_bits, third_bits, low_count=2), range(-4, 4), scale)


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
        return bit_fields(read, self.QS + 32 * (run // 2) + GROUP * half, shift=4 * (run % 2), mask=0xF)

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
        scale = six_bits(scales, 0) * shared_float16(read, d)
        offset = six_bits(offsets, 4) * shared_float16(read, dmin)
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
        fifth_bits = bit_fields(read, self.QH + GROUP * half, shift=run, mask=1)
        codes = join_bits(nibbles, fifth_bits)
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
        nibbles = bit_fields(read, 64 * half + GROUP * (group % 4), shift=4 * (group // 4), mask=0xF)
        high_bits = bit_fields(read, self.QH + 32 * half + GROUP * (group % 2), shift=2 * (group // 2), mask=3)
        signed_scale = (read.byte(WEIGHT, self.SCALES + read.group) ^ 0x80) - 0x80
        scale = read.to_float(signed_scale) * shared_float16(read, self.D)
        return Decoded(join_bits(nibbles, high_bits), range(-32, 32), scale)


class IQ4_XS(Ggml):
    """d, scales_h[2], scales_l[4], qs[128]. Each run of 32 columns has a 6-bit scale, and nibbles as in Q4_0."""

    number = 23
    block_bytes = 136
    SCALES_H = 2
    SCALES_L = 4
    QS = 8

    def decode(self, read: Reader) -> Decoded:
        run, half = divmod(read.group, 2)
        low = (read.byte(WEIGHT, self.SCALES_L + run // 2) >> (4 * (run % 2))) & 0xF
        high = (read.byte(WEIGHT, self.SCALES_H + run // 4) >> (2 * (run % 4))) & 3
        scale = read.to_float((low | (high << 4)) - 32) * shared_float16(read, 0)
        codes = bit_fields(read, self.QS + GROUP * run, shift=4 * half, mask=0xF)
        return Decoded(codes, IQ4_LEVELS, scale)
