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
NEST = 256
SEARCHED_SHARES = (1.0, 0.96, 0.92, 0.88, 0.84, 0.78, 1.04)  # of a block's largest magnitude
CODES, SCALES, OFFSET = "weight", "weight.absmax", "weight.nested_offset"
NESTED_SCALES, NESTED_LEVELS = "weight.nested_absmax", "weight.nested_quant_map"


@dataclass(frozen=True)
class NF4(Format):
    kind: Literal["nf4", "fp4"] = "nf4"
    block: int = 64
    nested: bool = True

    def storage(self, rows: int, columns: int) -> dict[str, Stored]:
        """A checkpoint has no tensor for the offset, but a number in the JSON of its quant_state."""
        if rows * columns % 2:
            raise ValueError("NF4 needs an even number of values")
        blocks, codes = -(-rows * columns // self.block), Stored(torch.uint8, (rows * columns // 2, 1))
        if not self.nested:
            return {CODES: codes, SCALES: Stored(torch.float32, (blocks,))}
        floats = {NESTED_SCALES: -(-blocks // NEST), NESTED_LEVELS: 256, OFFSET: 1}
        bytes_ = {CODES: codes, SCALES: Stored(torch.uint8, (blocks,))}
        return bytes_ | {name: Stored(torch.float32, (count,)) for name, count in floats.items()}

    def decodes(self, columns: int) -> bool:
        return columns % self.block == 0 and PERIOD % self.block == 0 and self.block % GROUP == 0

    def decode(self, read: Reader) -> Decoded:
        run = self.block // GROUP
        if self.nested:
            nest = read.position() >> (run * NEST).bit_length() - 1
            scale = read.look_up(NESTED_LEVELS, read.byte(SCALES, read.group // run), run)
            scale = scale * read.look_up(NESTED_SCALES, nest, run) + read.look_up(OFFSET, nest & 0, GROUP)
        else:
            scale = read.real(SCALES, read.group // run * 4, torch.float32)
        return Decoded(paired_codes(read, CODES, first_is_high=True), LEVELS[self.kind], scale, order=PAIRED)

    def expand(self, matrix: Matrix, rows: slice) -> Tensor:
        """Flat, since in general a block may run on into the next row."""
        first, stop = rows.start * matrix.shape[1], rows.stop * matrix.shape[1]
        blocks = slice(first // self.block, -(-stop // self.block))
        packed = matrix.tensors[CODES].view(-1)[blocks.start * self.block // 2 : blocks.stop * self.block // 2]
        levels = torch.tensor(LEVELS[self.kind], device=packed.device)
        pairs = torch.stack([levels.repeat_interleave(16), levels.repeat(16)], dim=1)
        values = pairs.index_select(0, F.pad(packed, (0, -len(packed) % (self.block // 2))).int()).view(-1, self.block)
        values *= self._scales(matrix, blocks)[:, None]
        return values.view(-1)[first % self.block :][: stop - first].view(-1, matrix.shape[1])

    def pack(self, matrix: Matrix, read: Rows, search: bool = False, largest: float | None = None) -> None:
        """Reads the source twice, so that codes are chosen for the scales as they are stored."""
        tensors, (rows, columns) = matrix.tensors, matrix.shape
        device, levels = tensors[CODES].device, LEVELS[self.kind]
        height = max(1, PACK_TILE_VALUES // columns // self.block) * self.block  # so that a tile is whole blocks
        tiles = [slice(start, min(start + height, rows)) for start in range(0, rows, height)]

        def blocks(tile: slice) -> Tensor:
            values = read(tile).to(device).float().flatten()
            return F.pad(values, (0, -len(values) % self.block)).view(-1, self.block)

        def scales(values: Tensor) -> Tensor:
            top = finite(values.abs().amax(1))
            return best_scales(values, (top * share for share in SEARCHED_SHARES), levels) if search else top

        self._store_scales(matrix, torch.cat([scales(blocks(tile)) for tile in tiles]))
        rising, codes = torch.tensor(levels, device=device).sort()
        for tile in tiles:
            values, first = blocks(tile), tile.start * columns // self.block
            ratios = values / self._scales(matrix, slice(first, first + len(values)))[:, None].clamp(min=1e-30)
            chosen = codes.byte().index_select(0, _nearest(ratios.view(-1), rising))
            target = tensors[CODES].view(-1)[tile.start * columns // 2 : tile.stop * columns // 2]
            target.copy_((chosen[0::2] << 4 | chosen[1::2])[: len(target)])

    def _scales(self, matrix: Matrix, blocks: slice) -> Tensor:
        tensors, stored = matrix.tensors, matrix.tensors[SCALES][blocks]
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
        even = torch.arange(-127, 129, device=scales.device) / 127
        tensors[NESTED_LEVELS].copy_(even * even.abs())
        tensors[OFFSET].copy_(scales.mean())
        nests = F.pad(scales.sub_(tensors[OFFSET]), (0, -len(scales) % NEST)).view(-1, NEST)
        tensors[NESTED_SCALES].copy_(nests.abs().amax(1).clamp_(min=1e-30))
        ratios = nests.div_(tensors[NESTED_SCALES][:, None]).view(-1)[: len(scales)]
        tensors[SCALES].copy_(_nearest(ratios, tensors[NESTED_LEVELS]))


def _nearest(values: Tensor, rising: Tensor) -> Tensor:
    return torch.bucketize(values, (rising[1:] + rising[:-1]) / 2, out_int32=True)
