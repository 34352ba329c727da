"""bitsandbytes' NF4 and FP4: the flattened matrix in blocks with a scale each, the first code in the high nibble.

With double quantization, a scale is itself a byte: nested_quant_map[byte] * nested_absmax[block / 256] + offset.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from quantized.formats.decoding import GROUP, PAIRED, PERIOD, Decoded, Reader, paired_codes
from quantized.formats.matrix import PACK_TILE_VALUES, Format, Matrix, Rows, Stored, finite
from quantized.formats.search import best_scales

LEVELS = {
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634,
        0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "fp4": tuple(sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 0.0625, 8, 12, 4, 6, 2, 3)),
}  # fmt: skip
NEST = 256  # blocks whose scales share a nested scale
SEARCHED_SHARES = (1.0, 0.96, 0.92, 0.88, 0.84, 0.78, 1.04)  # of a block's largest magnitude
LEAST_SCALE = 1e-30  # so that a block of zeros does not divide by zero

CODES = "weight"
SCALES = "weight.absmax"
OFFSET = "weight.nested_offset"
NESTED_SCALES = "weight.nested_absmax"
NESTED_LEVELS = "weight.nested_quant_map"


@dataclass(frozen=True)
class NF4(Format):
    kind: Literal["nf4", "fp4"] = "nf4"
    block: int = 64
    nested: bool = True

    def storage(self, rows: int, columns: int) -> dict[str, Stored]:
        """A checkpoint has no tensor for the offset, but a number in the JSON of its quant_state."""
        if rows * columns % 2:
            raise ValueError("NF4 needs an even number of values")
        blocks = -(-rows * columns // self.block)
        codes = Stored(torch.uint8, (rows * columns // 2, 1))
        if not self.nested:
            return {CODES: codes, SCALES: Stored(torch.float32, (blocks,))}
        return {
            CODES: codes,
            SCALES: Stored(torch.uint8, (blocks,)),
            NESTED_SCALES: Stored(torch.float32, (-(-blocks // NEST),)),
            NESTED_LEVELS: Stored(torch.float32, (256,)),  # one for each value of a byte
            OFFSET: Stored(torch.float32, (1,)),
        }

    def decodes(self, columns: int) -> bool:
        return columns % self.block == 0 and PERIOD % self.block == 0 and self.block % GROUP == 0

    def decode(self, read: Reader) -> Decoded:
        block_groups = self.block // GROUP
        block = read.group // block_groups
        if self.nested:
            nest_shift = (block_groups * NEST).bit_length() - 1  # a nest is a power of two groups
            nest = read.position() >> nest_shift
            level = read.look_up(NESTED_LEVELS, read.byte(SCALES, block), block_groups)
            scale = level * read.look_up(NESTED_SCALES, nest, block_groups)
            scale = scale + read.look_up(OFFSET, nest & 0, GROUP)  # the tensor's only element
        else:
            scale = read.real(SCALES, block * torch.float32.itemsize, torch.float32)
        return Decoded(paired_codes(read, CODES, first_is_high=True), LEVELS[self.kind], scale, order=PAIRED)

    def expand(self, matrix: Matrix, rows: slice) -> Tensor:
        """It works on the flattened matrix, since in general a block may run on into the next row."""
        columns = matrix.shape[1]
        start = rows.start * columns
        stop = rows.stop * columns
        blocks = slice(start // self.block, -(-stop // self.block))
        block_bytes = self.block // 2
        packed = matrix.tensors[CODES].view(-1)[blocks.start * block_bytes : blocks.stop * block_bytes]
        packed = F.pad(packed, (0, -len(packed) % block_bytes)).int()

        levels = torch.tensor(LEVELS[self.kind], device=packed.device)
        pair_by_byte = torch.stack([levels.repeat_interleave(16), levels.repeat(16)], dim=1)
        values = pair_by_byte.index_select(0, packed).view(-1, self.block)
        del packed
        values *= self._scales(matrix, blocks)[:, None]
        skipped = start % self.block
        return values.view(-1)[skipped : skipped + stop - start].view(-1, columns)

    def pack(self, matrix: Matrix, read: Rows, search: bool = False, largest: float | None = None) -> None:
        """Reads the source twice, so that codes are chosen for the scales as they are stored."""
        rows, columns = matrix.shape
        packed = matrix.tensors[CODES].view(-1)
        levels = LEVELS[self.kind]
        height = max(1, PACK_TILE_VALUES // columns // self.block) * self.block  # so that a tile is whole blocks
        tiles = [slice(start, min(start + height, rows)) for start in range(0, rows, height)]

        def read_blocks(tile: slice) -> Tensor:
            values = read(tile).to(packed.device).float().flatten()
            return F.pad(values, (0, -len(values) % self.block)).view(-1, self.block)

        def choose_scales(blocks: Tensor) -> Tensor:
            absmax = finite(blocks.abs().amax(1))
            if not search:
                return absmax
            return best_scales(blocks, (absmax * share for share in SEARCHED_SHARES), levels)

        self._store_scales(matrix, torch.cat([choose_scales(read_blocks(tile)) for tile in tiles]))

        rising_levels, their_codes = torch.tensor(levels, device=packed.device).sort()
        for tile in tiles:
            blocks = read_blocks(tile)
            first = tile.start * columns // self.block
            scales = self._scales(matrix, slice(first, first + len(blocks))).clamp(min=LEAST_SCALE)
            ratios = blocks / scales[:, None]
            codes = their_codes.byte().index_select(0, _nearest(ratios.view(-1), rising_levels))
            target = packed[tile.start * columns // 2 : tile.stop * columns // 2]
            target.copy_(((codes[0::2] << 4) | codes[1::2])[: len(target)])

    def _scales(self, matrix: Matrix, blocks: slice) -> Tensor:
        tensors = matrix.tensors
        stored = tensors[SCALES][blocks]
        if not self.nested:
            return stored
        nests = torch.arange(blocks.start, blocks.stop, device=stored.device) // NEST
        return tensors[NESTED_LEVELS][stored.int()] * tensors[NESTED_SCALES][nests] + tensors[OFFSET]

    def _store_scales(self, matrix: Matrix, scales: Tensor) -> None:
        tensors = matrix.tensors
        if not self.nested:
            tensors[SCALES].copy_(scales)
            return
        # The map is stored with the scales, so we choose it. Squares keep the usual ones fine beside an outlier.
        evenly_spaced = torch.arange(-127, 129, device=scales.device) / 127
        tensors[NESTED_LEVELS].copy_(evenly_spaced * evenly_spaced.abs())
        tensors[OFFSET].copy_(scales.mean())
        nests = F.pad(scales.sub_(tensors[OFFSET]), (0, -len(scales) % NEST)).view(-1, NEST)
        tensors[NESTED_SCALES].copy_(nests.abs().amax(1).clamp_(min=LEAST_SCALE))
        ratios = nests.div_(tensors[NESTED_SCALES][:, None]).view(-1)[: len(scales)]
        tensors[SCALES].copy_(_nearest(ratios, tensors[NESTED_LEVELS]))


def _nearest(values: Tensor, rising_levels: Tensor) -> Tensor:
    midpoints = (rising_levels[1:] + rising_levels[:-1]) / 2
    return torch.bucketize(values, midpoints, out_int32=True)
