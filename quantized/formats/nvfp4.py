"""NVFP4: 4-bit floats, the even column in the low nibble; an E4M3 scale for each 16; and one scale for the matrix."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from quantized.formats.decoding import E2M1, GROUP, PAIRED, Decoded, Reader, paired_codes
from quantized.formats.matrix import PACK_TILE_VALUES, Format, Matrix, Rows, Stored, finite, multiple, row_tiles
from quantized.formats.search import best_scales

E4M3 = torch.float8_e4m3fn
LARGEST_LEVEL = 6.0
LARGEST_SCALE = 448.0
LARGEST_SCALE_BITS = 0x7E
SIGN_BIT = 3  # of a code
# In steps of E4M3 from the scale that puts a group's largest value at 6. Five up puts it near 4, a finer level.
SEARCHED_STEPS = (0, -1, 1, -2, 3, 4, 5, 6)


@dataclass(frozen=True)
class NVFP4(Format):
    """As compressed-tensors names it, whose scale for the matrix is a divisor."""

    codes = "weight_packed"
    row_scale = "weight_global_scale"
    divides = True

    def storage(self, rows: int, columns: int) -> dict[str, Stored]:
        return {
            self.codes: Stored(torch.uint8, (rows, columns // 2)),
            "weight_scale": Stored(E4M3, (rows, multiple(columns, GROUP, "NVFP4"))),
            self.row_scale: Stored(torch.float32, (1,)),
        }

    def decode(self, read: Reader) -> Decoded:
        codes = paired_codes(read, self.codes)
        scale = read.real("weight_scale", read.group, E4M3)
        return Decoded(codes, E2M1, scale, order=PAIRED)

    def randomize_floats(self, matrix: Matrix, generator: torch.Generator) -> None:
        matrix.tensors["weight_scale"].view(torch.uint8).random_(0x28, 0x40, generator=generator)  # from 1/4 up to 2

    def pack(self, matrix: Matrix, read: Rows, search: bool = False, largest: float | None = None) -> None:
        """Reads the source twice, since the divisor depends on its largest value."""
        packed, stored_scales, divisor = (matrix.tensors[name] for name in self.storage(*matrix.shape))
        top = largest_magnitude(read, matrix.shape, packed.device) if largest is None else torch.tensor(largest)
        divisor.copy_(LARGEST_SCALE * LARGEST_LEVEL / top.clamp(min=1e-30))
        for tile in row_tiles(*matrix.shape, PACK_TILE_VALUES):
            groups = read(tile).to(packed.device).float().unflatten(1, (-1, GROUP))
            scales = (groups.abs().amax(-1) / LARGEST_LEVEL * divisor).clamp(max=LARGEST_SCALE).to(E4M3)
            if search:
                scales = best_scales(groups * divisor, _nearby_scales(scales), E2M1).to(E4M3)
            steps = (scales.float() / divisor).clamp(min=torch.finfo(torch.float32).tiny)
            codes = _nearest_codes(groups / steps[..., None]).flatten(1)
            packed[tile] = codes[:, 0::2] | (codes[:, 1::2] << 4)
            stored_scales[tile] = scales


@dataclass(frozen=True)
class ModelOptNVFP4(NVFP4):
    """The same under other names, with a multiplier. Nothing packs it."""

    codes = "weight"
    row_scale = "weight_scale_2"
    divides = False


def largest_magnitude(read: Rows, shape: tuple[int, int], device: torch.device) -> Tensor:
    by_tile = [read(tile).to(device).abs().max() for tile in row_tiles(*shape, PACK_TILE_VALUES)]
    return finite(torch.stack(by_tile).max().float())


def _nearby_scales(scales: Tensor) -> Iterator[Tensor]:
    """Positive E4M3 floats rise with their bits, so a step in the bits gives a neighbouring float."""
    for step in SEARCHED_STEPS:
        bits = (scales.view(torch.uint8).short() + step).clamp(1, LARGEST_SCALE_BITS).byte()
        yield bits.view(E4M3).float()


def _nearest_codes(values: Tensor) -> Tensor:
    """E2M1 codes, ties going to the even code as in IEEE rounding."""
    magnitudes = values.abs()
    codes = (values < 0).to(torch.uint8) << SIGN_BIT
    for below, (low, high) in enumerate(pairwise(E2M1[:8])):
        midpoint = (low + high) / 2
        ties_go_up = below % 2 == 1
        codes += (magnitudes >= midpoint) if ties_go_up else (magnitudes > midpoint)
    return codes
